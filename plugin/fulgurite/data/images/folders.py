"""List the images of a folder, and the classes that its subfolders stand for."""

import logging
import os
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from .formats import DECODED_SUFFIXES, IMAGE_SUFFIXES, UNDECODED_SUFFIXES

log = logging.getLogger(__name__)

_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def is_hidden(name: str) -> bool:
    """Whether it is what operating systems and editors leave in a folder."""
    return name.startswith(".") or name in _SYSTEM_NAMES


def superseded(names: Set[str]) -> list[str]:
    """The originals that are not decoded, such as ``a.cr2``, and have a copy that is, such as ``a.jpg``."""
    if not (originals := [name for name in names if name.lower().endswith(UNDECODED_SUFFIXES)]):
        return []
    stems = {name.rpartition(".")[0] for name in names if name.lower().endswith(DECODED_SUFFIXES)}
    return [name for name in originals if name in stems or name.rpartition(".")[0] in stems]


def list_images(root: Path, classes: Sequence[str] | None) -> tuple[list[str], list[int], list[str]]:
    """Give the paths, their labels and the classes. A flat folder has neither labels nor classes."""
    loose, folders = _contents(root)
    found = {folder.name: list(_images_below(folder, (root,))) for folder in folders}
    filled = [name for name, paths in found.items() if paths]
    if not filled:
        if not loose:
            raise ValueError(f"There are no images in {root}. Name a folder of images, or of class folders.")
        if classes is not None:
            raise ValueError(f"classes is given, but {root} has no class folders. Leave it out.")
        return loose, [], []

    if classes is None:
        classes = list(found)
        if _SPLITS.issuperset(name.lower() for name in filled):
            raise ValueError(f"{root} holds splits, not classes. Name one, such as {root / filled[0]}.")
        if empty := [name for name in found if name not in filled]:
            raise ValueError(
                f"{root / empty[0]} has no images. Remove it, or name the class folders with classes=[…]."
            )
    elif unknown := sorted(set(filled) - set(classes)):
        raise ValueError(f"{root / unknown[0]} is not in classes. Add it there, or move the folder away.")
    paths = [path for name in classes for path in found.get(name, ())]
    if len(loose) > len(paths):
        raise ValueError(
            f"Most images of {root} lie beside its folders, such as {filled[0]}. Move them into class "
            "folders, or give their paths as a list."
        )
    if loose:
        log.warning("Images in no class folder are left out: %s, such as %s.", f"{len(loose):,}", loose[0])
    return paths, [label for label, name in enumerate(classes) for _ in found.get(name, ())], list(classes)


def _contents(folder: Path) -> tuple[list[str], list[Path]]:
    """A folder's own images and its subfolders, sorted."""
    with os.scandir(folder) as scan:
        entries = sorted((entry for entry in scan if not is_hidden(entry.name)), key=lambda entry: entry.name)
    names = {
        entry.name for entry in entries if entry.name.lower().endswith(IMAGE_SUFFIXES) and not entry.is_dir()
    }
    names.difference_update(superseded(names))
    images = [entry.path for entry in entries if entry.name in names]
    return images, [Path(entry) for entry in entries if entry.is_dir()]


def _images_below(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """Links are followed, unless they lead back to a folder above."""
    if folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in above):
        return
    images, folders = _contents(folder)
    yield from images
    for inner in folders:
        yield from _images_below(inner, (*above, folder))
