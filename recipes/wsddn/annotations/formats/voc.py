"""Read PASCAL VOC: an XML file a photo, and lists that name each split's photos."""

import logging
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from tqdm import tqdm

from ....data.lfs import is_lfs_pointer
from ....data.sources.image_names import ANNOTATION_FOLDERS, subfolder
from ....data.sources.listing import files_below, visible_entries
from ....data.tables.cells import is_image
from ....data.tables.lists import Row, read_rows
from ....data.tables.reader import open_bytes
from ....data.tables.spellings import fold
from ....errors import UserError
from ..entries import NOT_A_BOX, Annotation, Entry, Listing, ReadOptions, stated_size

log = logging.getLogger(__name__)

MAX_BYTES = 16 * 2**20


def is_voc_file(file: Path) -> bool:
    """Whether it starts like a VOC annotation, or is a Git LFS pointer, which may stand for one."""
    try:
        with file.open("rb") as stream:
            start = stream.read(4096)
        return bool(re.search(rb"(?i)<annotation[\s>]", start)) or is_lfs_pointer(start)
    except OSError:
        return False


class VocFolder:
    """The XML files at any depth in ``xml_folder``, and the split lists of the set in ``root``."""

    def __init__(self, root: Path, xml_folder: Path, options: ReadOptions) -> None:
        self.root, self.xml_folder, self.options = root, xml_folder, options

    @cached_property
    def _files(self) -> dict[str, str]:
        return {name[:-4]: name for name in files_below(self.xml_folder) if name.lower().endswith(".xml")}

    def split_lists(self) -> dict[str, Path]:
        """The lists by name, less a test list whose annotations were withheld."""
        sets = subfolder(self.root, "ImageSets")
        entries = visible_entries(subfolder(sets, "Main") or sets) if sets else []
        lists = {e.name[:-4].lower(): Path(e) for e in entries if e.name.lower().endswith(".txt")}
        if "test" in lists and not any(map(self._stem, read_rows(lists["test"]))):
            log.info("%s names no annotated photo, so it is not used.", lists.pop("test"))
        return lists

    def read_all(self) -> Listing:
        listing = self._read(self._files, self.xml_folder)
        if listing.entries[0].folder == self.xml_folder:
            annotated = {entry.name for entry in listing.entries}
            if others := [n for n in files_below(self.xml_folder) if is_image(n) and n not in annotated]:
                self.options.problems.warn(
                    f"{len(others):,} images in {self.xml_folder} have no XML file and are left out, "
                    f"such as {others[0]}. Give an empty scene a file without objects."
                )
        return listing

    def read_split(self, file: Path) -> Listing:
        stems = []
        for row in read_rows(file):
            if stem := self._stem(row):
                stems.append(stem)
            else:
                cure = f"{self.xml_folder} has no XML file of that name. Add it, or remove the line."
                self.options.problems.refuse(str(row.error(cure)))
        return self._read(dict.fromkeys(stems), file)

    def _stem(self, row: Row) -> str | None:
        """A line is a stem or a path, and in a class's own list has a number after it."""
        text = row.text.replace("\\", "/")
        for name in (text, re.sub(r"\s+-?[01]$", "", text)):
            without_suffix = posixpath.splitext(name)[0]
            for stem in (name, without_suffix, posixpath.basename(without_suffix)):
                if stem in self._files:
                    return stem
        return None

    def _read(self, stems: Iterable[str], source: Path) -> Listing:
        entries = []
        for stem in tqdm(stems, desc=f"Reading {source.name}", unit="file", delay=1, leave=False):
            try:
                entries.append(_read_entry(self.xml_folder / self._files[stem], stem))
            except UserError as error:
                self.options.problems.refuse(str(error))
        if not entries:
            reason = self.options.problems.found[-1:] or ["Check the path, and that the files are there."]
            raise UserError(f"{source} gives no photo with a legible XML file.\n{reason[0]}")
        names = [list(self._image_names(entry)) for entry in entries]
        finder = self.options.image_finder([n for each in names for n in each], self.xml_folder)
        for entry, choices in zip(entries, names, strict=True):
            found = [finder.find(name) for name in choices]
            entry.name, entry.not_found = next((each for each in found if not each[1]), found[0])
            entry.folder = finder.folder
        return Listing(source, entries)

    def _image_names(self, entry: Entry) -> Iterator[str]:
        """The XML file's own name comes first, as ``filename`` is left behind when files are renamed."""
        yield entry.name
        stated = posixpath.basename(entry.fields.get("filename", "").replace("\\", "/"))
        name = posixpath.join(posixpath.dirname(entry.name), stated)
        stem = posixpath.splitext(name)[0]
        if stated and (stem == entry.name or stem not in self._files):
            yield name


def complete_from_xml(entries: Sequence[Entry]) -> None:
    """Give a table's photos the boxes and difficult flags of their XML files, where the two agree.

    A table that was made from those files leaves some of that out. One that says otherwise stands.
    """

    @cache
    def annotations_in(top: Path) -> Path | None:
        return subfolder(top, *ANNOTATION_FOLDERS) if os.access(top, os.R_OK) else None

    stems = Counter(entry.path.stem for entry in entries)
    for entry in (entry for entry in entries if entry.annotations and not entry.not_found):
        path = entry.path
        shared = filter(None, map(annotations_in, path.parents[:2])) if stems[path.stem] == 1 else ()
        files = (folder / f"{path.stem}.xml" for folder in (path.parent, *shared))
        if file := next(filter(is_voc_file, files), None):
            with suppress(UserError):
                own = _read_entry(file, entry.name)
                boxed = entry.has_boxes
                ours = {(fold(each.name), boxed and each.box) for each in entry.annotations}
                theirs = {(fold(each.name), boxed and each.box) for each in own.annotations}
                if ours == theirs and not any(each.difficult or each.crowd for each in entry.annotations):
                    entry.annotations, entry.size, entry.is_normalized = own.annotations, own.size, False


def _read_entry(file: Path, stem: str) -> Entry:
    root = _parse(file)
    if root.tag != "annotation":
        raise UserError(f"{file} starts with <{root.tag}>, and a VOC file with <annotation>. Move it away.")
    objects = root.findall("object") + root.findall("objects/object")
    annotations = [_read_object(element, f"{file}, object {i}") for i, element in enumerate(objects, start=1)]
    about = (leaf for child in root if child.tag not in ("object", "objects") for leaf in child.iter())
    fields = {leaf.tag: text for leaf in about if (text := (leaf.text or "").strip())}
    size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
    return Entry(file.parent, stem, stem, str(file), annotations, size, fields)


def _read_object(element: Element, place: str) -> Annotation:
    if not (name := element.findtext("name", "").strip()):
        raise UserError(f"{place} has no <name>. Give it its class, or remove it.")
    difficult = fold(element.findtext("difficult", "")) in ("1", "1.0", "true", "yes")
    corners = [element.findtext(f"bndbox/{key}", "").strip() for key in ("xmin", "ymin", "xmax", "ymax")]
    if not any(corners):
        return Annotation(name, None, difficult)
    try:
        x1, y1, x2, y2 = map(float, corners)
    except ValueError:
        return Annotation(name, NOT_A_BOX, difficult)
    return Annotation(name, (x1 - 1, y1 - 1, x2, y2), difficult)


def _parse(file: Path) -> Element:
    """The tree, with names in lower case. Expat is called directly, to stop at the first entity."""

    def refuse_entity(*_: object) -> None:
        raise UserError(f"{file}, line {parser.CurrentLineNumber} declares an entity. Remove the DOCTYPE.")

    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = lambda tag, _: builder.start(tag.rpartition(":")[2].lower(), {})
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        with open_bytes(file, MAX_BYTES) as stream:
            parser.Parse(stream.read(), True)
    except expat.ExpatError as error:
        raise UserError(
            f"{file}, line {error.lineno}, column {error.offset + 1}: {expat.ErrorString(error.code)}.\n"
            "Repair the XML there (it is UTF-8, with & written as &amp;), or export the file again."
        ) from None
    except (ValueError, LookupError) as error:
        raise UserError(f"{file}, line 1: {error}. Save it as UTF-8.") from None
    return builder.close()
