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
from xml.etree.ElementTree import Element

from tqdm import tqdm

from fulgurite.data.lfs import is_lfs_pointer

from ....data.sources.image_names import ANNOTATION_FOLDERS, subfolder
from ....data.sources.listing import files_below, visible_entries
from ....data.tables.lists import Row, read_rows
from ....data.tables.spellings import fold
from ....errors import UserError
from ..entries import NOT_A_BOX, Annotation, Entry, Listing, ReadOptions, stated_size
from .locating import warn_of_unannotated
from .parsing import parse_xml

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

    def read_file(self, file: Path) -> Listing:
        return self._read([file.name[:-4]], file)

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
            warn_of_unannotated(listing.entries, self.xml_folder, "XML", self.options)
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
                entries.append(read_voc_file(self.xml_folder / self._files[stem], stem))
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
                own = read_voc_file(file, entry.name)
                boxed = entry.has_boxes
                ours = {(fold(each.name), boxed and each.box) for each in entry.annotations}
                theirs = {(fold(each.name), boxed and each.box) for each in own.annotations}
                if ours == theirs and not any(each.difficult or each.crowd for each in entry.annotations):
                    entry.annotations, entry.size, entry.is_normalized = own.annotations, own.size, False


def read_voc_file(file: Path, stem: str) -> Entry:
    root = parse_xml(file, MAX_BYTES)
    if root.tag != "annotation":
        raise UserError(f"{file} starts with <{root.tag}>, and a VOC file with <annotation>. Move it away.")
    objects = root.findall("object") + root.findall("objects/object")
    annotations = [_read_object(element, f"{file}, object {i}") for i, element in enumerate(objects, start=1)]
    about = (leaf for child in root if child.tag not in ("object", "objects") for leaf in child.iter())
    fields = {leaf.tag: text for leaf in about if (text := (leaf.text or "").strip())}
    size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
    others = [fields[key] for key in ("path", "filename") if key in fields]
    if "folder" in fields:
        others.append(f"{fields['folder']}/{stem}")
    return Entry(file.parent, stem, stem, str(file), annotations, size, fields, other_names=others)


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
