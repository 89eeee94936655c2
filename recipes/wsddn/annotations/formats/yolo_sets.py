"""Find the splits of a YOLO set, and pair each one's photos with their label files."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ....data.sources.image_names import IMAGE_FOLDERS, endings, locate, normalize, split_suffix, subfolder
from ....data.sources.listing import files_below, visible_entries, walk
from ....data.tables.cells import is_image
from ....data.tables.reader import MAX_BYTES, read_lines
from ....data.tables.split_columns import ROLES, role_of
from ....errors import UnlabelledError, UserError, quote_some
from ..entries import Entry, Listing, Reader, ReadOptions, Source
from .locating import find_photos, name_from_one_folder, warn_of_unannotated
from .parsing import holds
from .yolo import (
    Classes,
    classes_in_yaml,
    classes_near,
    is_label_file,
    is_names_file,
    read_label_file,
    read_yaml,
    yaml_files,
)

log = logging.getLogger(__name__)

_IMAGES = ("images", "jpegimages")
_SPLITS = ("train", "val", "valid", "validation", "test")


def yolo_set(folder: Path, options: ReadOptions) -> Source | None:
    """The set that a ``data.yaml``, a ``labels/`` or Darknet's lists in ``folder`` make of it."""
    yamls = [file for file in yaml_files(folder) if not options.is_set_aside(file)]
    if len(yamls) > 1 and _has_labels(folder, options):
        raise UserError(f"{folder} has several of YOLO's {quote_some([f.name for f in yamls])}. Give one.")
    if yamls and (_has_labels(folder, options) or not any(map(is_image, walk(folder, "", ())))):
        return from_yaml(yamls[0], options)
    return _without_yaml(folder, None, options)


def from_yaml(file: Path, options: ReadOptions) -> Source:
    content = read_yaml(file)
    classes = classes_in_yaml(file, content)
    tops = _tops(file, content)
    places: dict[str, list[Path]] = {}
    for name in _SPLITS:
        paths = {path: _resolve(path, tops) for path in _paths(content.get(name))}
        if missing := [path for path, found in paths.items() if found is None]:
            message = f"{file} has {name}: {missing[0]}, which is not in {tops[0]}"
            if name == "train" or len(missing) < len(paths):
                raise UserError(f"{message}.\nCorrect it, or put the file beside the set's folders.")
            (log.info if name == "test" else log.warning)("%s, so that split is not used.", message)
        elif (found := list(filter(None, paths.values()))) in places.values():
            log.info("In %s, %s repeats another split, so it is not used.", file, name)
        elif found:
            places[name] = found
    if not places:
        whole = partial(read_yolo, [tops[0]], classes, options)
        return _without_yaml(tops[0], classes, options) or Source(tops[0], whole=whole)
    return Source(file.parent, {n: partial(read_yolo, p, classes, options, n) for n, p in places.items()})


def labels_of_yaml(file: Path) -> list[Path]:
    """The folders that hold the label files of all its splits."""
    content = read_yaml(file)
    tops = _tops(file, content)
    found = filter(None, (_resolve(path, tops) for name in _SPLITS for path in _paths(content.get(name))))
    folders = (_labels_for(place) or place if place.is_dir() else place.parent for place in found)
    return list(dict.fromkeys(folders)) or tops[:1]


def _tops(file: Path, content: dict[str, Any]) -> list[Path]:
    """Where the splits' paths may start. ``path`` is often another machine's."""
    top = file.parent / os.path.expanduser(str(content.get("path") or "").replace("\\", "/"))  # noqa: PTH111
    return [Path(os.path.normpath(top)), file.parent] if os.access(top, os.R_OK) else [file.parent]


def _paths(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str) and each not in ("", "~", "null", "None")]


def _resolve(written: str, tops: Sequence[Path]) -> Path | None:
    """A path may start on another machine or, as Roboflow's do, a folder too high.

    An export without its photos has only the labels' side of it.
    """
    path = written.replace("\\", "/")
    for name in (normalize(path), path, *endings(normalize(path).lstrip("/"))):
        for top in tops:
            if found := locate([top], name):
                return Path(found)
            if labels := _labels_for(top / name):
                return labels
    return None


def _without_yaml(folder: Path, classes: Classes | None, options: ReadOptions) -> Source | None:
    labels = subfolder(folder, "labels") or _labels_for(folder)
    if folder.name.lower() == "labels" or (not labels and folder.parent.name.lower() == "labels"):
        labels = folder
    entries = [Path(entry) for entry in visible_entries(folder)]
    lists = {f.stem.lower(): f for f in entries if f.stem.lower() in ROLES and is_photo_list(f)}
    is_darknet = lists and any(map(is_names_file, entries))
    if not ((labels or is_darknet) and _has_labels(labels or folder, options)):
        return None
    inside = [Path(entry) for entry in visible_entries(labels) if entry.is_dir()] if labels else []
    places = {each.name.lower(): each for each in inside if role_of(each.name.lower())}
    places = places if len(places) == len(inside) and inside else lists
    classes = classes or classes_near(labels or folder)
    splits: dict[str, Reader] = {n: partial(read_yolo, [p], classes, options, n) for n, p in places.items()}
    return Source(folder, splits, partial(read_yolo, [labels or folder], classes, options))


def _has_labels(folder: Path, options: ReadOptions) -> bool:
    files = (folder / name[1:] for name in walk(folder, "", ()) if name.lower().endswith(".txt"))
    return any(not options.is_set_aside(file) and is_label_file(file) for file in files)


def is_photo_list(file: Path) -> bool:
    """Whether a text file starts with a photo's path alone on a line."""
    if file.suffix.lower() != ".txt" or not holds(file, rb"\S"):
        return False
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        first = stream.read(4096).strip().partition("\n")[0].strip(' "')
    return is_image(first) and not re.search(r"[\t;|]", first)


def lists_labelled_photos(file: Path) -> bool:
    return is_photo_list(file) and any(label for _, _, label in _listed(file))


def _with_folder(path: Path, old: Sequence[str], new: Sequence[str]) -> Iterator[Path]:
    """``path``, with the last of its folders that is called one of ``old`` called each of ``new``."""
    places = [i for i, part in enumerate(path.parts) if part.lower() in old]
    for name in new if places else ():
        for spelling in dict.fromkeys((name, name.title(), name.replace("jpegi", "JPEGI"))):
            yield Path(*path.parts[: places[-1]], spelling, *path.parts[places[-1] + 1 :])


def _labels_for(images: Path) -> Path | None:
    """``labels/train`` for ``images/train``."""
    return next(filter(os.path.isdir, _with_folder(images, _IMAGES, ["labels"])), None)


def read_yolo(places: Sequence[Path], classes: Classes, options: ReadOptions, split: str = "") -> Listing:
    """A split, from its folders of photos or of labels, its lists of photos, or one label file."""
    entries: list[Entry] = []
    for place in places:
        if place.is_dir():
            entries += _read_folder(place, classes, options, split)
        elif is_label_file(place):
            entry = read_label_file(place, place.parent, classes, options.problems)
            entries += find_photos([entry], _images_for(place.parent), options)
        else:
            entries += _read_list(place, classes, options, split)
    if len({entry.folder for entry in entries}) > 1:
        name_from_one_folder(entries)
    entries = list({entry.name: entry for entry in entries}.values())
    if not any(entry.annotations for entry in entries) and role_of(split) != "val":
        raise UnlabelledError(
            f"No photo of {places[0]} has a label file with a box.\n"
            "YOLO has a.txt beside a.jpg, or labels/a.txt for images/a.jpg. Check the folders' names."
        )
    if classes.file is None:
        options.problems.warn(
            f"No file names the classes of {places[0]}, so they are called by their numbers. "
            "Put a classes.txt there, with a name on each line."
        )
    # One piece needs no more classes than it uses, and labelImg lists its own examples among them.
    declared = dict.fromkeys(classes.names.values() if split else ())
    return Listing(places[0], entries, declared, class_numbers=classes.names)


def _images_for(labels: Path) -> Path:
    return next(filter(os.path.isdir, _with_folder(labels, ["labels"], IMAGE_FOLDERS)), labels)


def _read_folder(place: Path, classes: Classes, options: ReadOptions, split: str) -> list[Entry]:
    labels = subfolder(place, "labels") or _labels_for(place) or place
    names = files_below(labels)
    stems = {split_suffix(name)[0] for name in names if is_image(name)}
    images = labels if stems else _images_for(labels)
    files = [labels / name for name in names if _is_for_a_photo(labels, name, stems)]
    entries = [read_label_file(file, labels, classes, options.problems) for file in files]
    entries = find_photos(entries, images, options, split)
    for entry in (entry for entry in entries if entry.not_found):
        options.problems.warn(
            f"{entry.place} is not used: {entry.not_found}. Restore its photo, or remove the file.",
            "a label file and no image",
        )
    entries = [entry for entry in entries if not entry.not_found]
    if not entries or entries[0].folder == images:
        known = {entry.name for entry in entries}
        others = [name for name in files_below(images) if is_image(name) and name not in known]
        _note_unlabelled(others, len(entries), images, options)
        entries += [Entry(images, name, name, str(images / name), []) for name in others]
    elif not split:
        warn_of_unannotated(entries, entries[0].folder, "label", options)
    return sorted(entries, key=lambda entry: entry.name)


def _is_for_a_photo(folder: Path, name: str, photos: set[str]) -> bool:
    """Notes and lists lie among the labels too."""
    file = folder / name
    if file.suffix.lower() != ".txt":
        return False
    if name[:-4] in photos:
        return True
    is_note = is_names_file(file) or file.stem.lower().startswith(("readme", "licen")) or is_photo_list(file)
    return is_label_file(file) if photos else not is_note


def _note_unlabelled(names: Sequence[str], labelled: int, place: Path, options: ReadOptions) -> None:
    if not (names and labelled):
        return
    note = (
        f"{len(names):,} photos of {place} have no label file and count as empty scenes, such as {names[0]}."
    )
    if len(names) > labelled:
        options.problems.warn(f"{note} If they are only not labelled yet, move them away.")
    else:
        log.info("%s", note)


def _listed(file: Path) -> Iterator[tuple[str, Path, Path | None]]:
    """The place, photo and label file of each line. Darknet's lines start from its own folder."""
    for number, line in enumerate(read_lines(file, MAX_BYTES), start=1):
        if not (written := line.strip().strip('"').replace("\\", "/")) or written.startswith("# "):
            continue
        names = (written, *endings(normalize(written).lstrip("/")))
        paths = [Path(os.path.normpath(top / name)) for name in names for top in file.parents[:2]]
        pairs = ((path, _label_of(path)) for path in paths if is_image(path.name))
        found = next((pair for pair in pairs if pair[1] or os.access(pair[0], os.F_OK)), (paths[0], None))
        yield f"{file}, line {number}", *found


def _label_of(photo: Path) -> Path | None:
    beside = photo.with_suffix(".txt")
    return next(filter(os.path.isfile, (*_with_folder(beside, _IMAGES, ["labels"]), beside)), None)


def _read_list(file: Path, classes: Classes, options: ReadOptions, split: str) -> list[Entry]:
    entries, unlabelled = [], []
    for place, photo, label in _listed(file):
        entry = Entry(photo.parent, photo.name, photo.name, place, [], is_normalized=True)
        if label:
            entry.annotations = read_label_file(label, label.parent, classes, options.problems).annotations
        else:
            unlabelled.append(photo.name)
        entries.append(entry)
    _note_unlabelled(unlabelled, len(entries) - len(unlabelled), file, options)
    if not entries:
        raise UserError(f"{file} names no photo. Write a photo's path on each line.")
    name_from_one_folder(entries)
    if options.images or not any(os.access(entry.path, os.F_OK) for entry in entries):
        folder = entries[0].folder
        return find_photos(entries, folder if folder.is_dir() else file, options, split)
    return entries
