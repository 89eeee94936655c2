"""PASCAL VOC: an XML file a photo, and lists that name each split's photos."""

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
from ....data.sources.image_names import ANNOTATION_FOLDERS, ImageFinder, is_image, subfolder
from ....data.sources.layouts import files_below, visible_entries
from ....data.tables.lists import Row, read_rows
from ....errors import UserError
from ..entries import NOT_A_BOX, Entry, Listing, Mark, Reading, plain, read_limited, stated_size

log = logging.getLogger(__name__)

MAX_BYTES = 16 * 2**20


def is_voc_file(file: Path) -> bool:
    """Or a Git LFS pointer, which may stand for one."""
    try:
        with file.open("rb") as stream:
            start = stream.read(4096)
        return bool(re.search(rb"(?i)<annotation[\s>]", start)) or is_lfs_pointer(start)
    except OSError:
        return False


class VocFolder:
    """The XML files at any depth in ``annotations``, and the split lists of the set in ``root``."""

    def __init__(self, root: Path, annotations: Path, reading: Reading) -> None:
        self.root, self.annotations, self.reading = root, annotations, reading

    @cached_property
    def _files(self) -> dict[str, str]:
        return {name[:-4]: name for name in files_below(self.annotations) if name.lower().endswith(".xml")}

    def split_lists(self) -> dict[str, Path]:
        """The lists by name, less a test list whose annotations were withheld."""
        sets = subfolder(self.root, "ImageSets")
        entries = visible_entries(subfolder(sets, "Main") or sets) if sets else []
        lists = {e.name[:-4].lower(): Path(e) for e in entries if e.name.lower().endswith(".txt")}
        if "test" in lists and not any(map(self._stem, read_rows(lists["test"]))):
            log.info("%s names no annotated photo, so it is not used.", lists.pop("test"))
        return lists

    def read_all(self) -> Listing:
        listing = self._read(self._files, self.annotations)
        if listing.entries[0].folder == self.annotations:
            annotated = {entry.name for entry in listing.entries}
            if others := [n for n in files_below(self.annotations) if is_image(n) and n not in annotated]:
                self.reading.problems.warn(
                    f"{len(others):,} images in {self.annotations} have no XML file and are left out, "
                    f"such as {others[0]}. Give an empty scene a file without objects."
                )
        return listing

    def read_split(self, file: Path) -> Listing:
        stems = []
        for row in read_rows(file):
            if stem := self._stem(row):
                stems.append(stem)
            else:
                cure = f"{self.annotations} has no XML file of that name. Add it, or remove the line."
                self.reading.problems.refuse(str(row.error(cure)))
        return self._read(dict.fromkeys(stems), file)

    def _stem(self, row: Row) -> str | None:
        """A line is a stem or a path, and in a class's own list has a number after it."""
        text = row.text.replace("\\", "/")
        for name in (text, re.sub(r"\s+-?[01]$", "", text)):
            bare = posixpath.splitext(name)[0]
            for stem in (name, bare, posixpath.basename(bare)):
                if stem in self._files:
                    return stem
        return None

    def _read(self, stems: Iterable[str], source: Path) -> Listing:
        entries = []
        for stem in tqdm(stems, desc=f"Reading {source.name}", unit="file", delay=1, leave=False):
            try:
                entries.append(_read_entry(self.annotations / self._files[stem], stem))
            except UserError as error:
                self.reading.problems.refuse(str(error))
        if not entries:
            reason = self.reading.problems.found[-1:] or ["Check the path, and that the files are there."]
            raise UserError(f"{source} gives no photo with a legible XML file.\n{reason[0]}")
        names = [list(self._image_names(entry)) for entry in entries]
        finder = ImageFinder([n for each in names for n in each], self.annotations, "", self.reading)
        for entry, choices in zip(entries, names, strict=True):
            found = [finder.find(name) for name in choices]
            entry.name, entry.trouble = next((each for each in found if not each[1]), found[0])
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
    for entry in (entry for entry in entries if entry.marks and not entry.trouble):
        path = entry.path
        shared = filter(None, map(annotations_in, path.parents[:2])) if stems[path.stem] == 1 else ()
        files = (folder / f"{path.stem}.xml" for folder in (path.parent, *shared))
        if file := next(filter(is_voc_file, files), None):
            with suppress(UserError):
                own = _read_entry(file, entry.name)
                boxed = any(mark.box for mark in entry.marks)
                ours, theirs = ({(plain(m.name), boxed and m.box) for m in e.marks} for e in (entry, own))
                if ours == theirs and not any(mark.difficult or mark.crowd for mark in entry.marks):
                    entry.marks, entry.size, entry.in_shares = own.marks, own.size, False


def _read_entry(file: Path, stem: str) -> Entry:
    root = _parse(file)
    if root.tag != "annotation":
        raise UserError(f"{file} starts with <{root.tag}>, and a VOC file with <annotation>. Move it away.")
    objects = root.findall("object") + root.findall("objects/object")
    marks = [_read_object(element, f"{file}, object {i}") for i, element in enumerate(objects, start=1)]
    about = (leaf for child in root if child.tag not in ("object", "objects") for leaf in child.iter())
    fields = {leaf.tag: text for leaf in about if (text := (leaf.text or "").strip())}
    size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
    return Entry(file.parent, stem, stem, str(file), marks, size, fields)


def _read_object(element: Element, place: str) -> Mark:
    if not (name := element.findtext("name", "").strip()):
        raise UserError(f"{place} has no <name>. Give it its class, or remove it.")
    difficult = plain(element.findtext("difficult", "")) in ("1", "1.0", "true", "yes")
    corners = [element.findtext(f"bndbox/{key}", "").strip() for key in ("xmin", "ymin", "xmax", "ymax")]
    if not any(corners):
        return Mark(name, None, difficult)
    try:
        x1, y1, x2, y2 = map(float, corners)
    except ValueError:
        return Mark(name, NOT_A_BOX, difficult)
    return Mark(name, (x1 - 1, y1 - 1, x2, y2), difficult)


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
        parser.Parse(read_limited(file, MAX_BYTES), True)
    except expat.ExpatError as error:
        raise UserError(
            f"{file}, line {error.lineno}, column {error.offset + 1}: {expat.ErrorString(error.code)}.\n"
            "Repair the XML there (it is UTF-8, with & written as &amp;), or export the file again."
        ) from None
    except (ValueError, LookupError) as error:
        raise UserError(f"{file}, line 1: {error}. Save it as UTF-8.") from None
    return builder.close()
