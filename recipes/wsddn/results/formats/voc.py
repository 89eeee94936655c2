"""Write a PASCAL VOC set: ``JPEGImages/``, ``Annotations/`` and ``ImageSets/Main/``."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, SubElement

from ....data.sources.outputs import DEVKIT
from ....system.output_folder import atomic_write
from ...photos import Photo
from .common import DESCRIPTION, Box, add_texts, to_xml

log = logging.getLogger(__name__)

_IMAGES, _ANNOTATIONS, _LISTS = _FOLDERS = "JPEGImages", "Annotations", "ImageSets"


class VocSet:
    """torchvision's ``VOCDetection`` looks only in ``VOCdevkit/VOC2012``, which gets links to the folders."""

    def __init__(self, folder: Path, class_names: Sequence[str]) -> None:
        self.folder, self.class_names = folder, class_names
        (devkit := folder / DEVKIT / "VOC2012").mkdir(parents=True)
        try:
            for name in _FOLDERS:
                (folder / name).mkdir()
                (devkit / name).symlink_to(Path("..", "..", name), target_is_directory=True)
        except OSError as error:
            log.warning(
                "Cannot make links here: %s. For torchvision, move the folders of %s/ into its %s/.",
                *(error.strerror, folder.name, devkit.relative_to(folder)),
            )

    def paths(self, name: PurePosixPath, split: str) -> tuple[Path, Path]:
        """A photo's image and its labels. VOC's readers know no other suffix than ``.jpg``."""
        return self.folder / _IMAGES / f"{name.stem}.jpg", self.folder / _ANNOTATIONS / f"{name.stem}.xml"

    def labels(self, photo: Photo, name: PurePosixPath, boxes: Iterable[Box]) -> bytes:
        """The boxes are whole pixels, 1-based and inclusive."""
        root, (height, width) = Element("annotation"), photo.size
        add_texts(root, folder=_IMAGES, filename=f"{name.stem}.jpg")
        add_texts(SubElement(root, "source"), database=DESCRIPTION)
        add_texts(SubElement(root, "size"), width=width, height=height, depth=3)
        add_texts(root, segmented=0)
        for box in boxes:
            entry = SubElement(root, "object")
            add_texts(entry, name=self.class_names[box.label], pose="Unspecified", truncated=0, difficult=0)
            xmax, ymax = max(round(box.x2), 1), max(round(box.y2), 1)
            xmin, ymin = min(round(box.x1) + 1, xmax), min(round(box.y1) + 1, ymax)
            add_texts(SubElement(entry, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        return to_xml(root)

    def write_splits(self, stems: Mapping[str, Sequence[str]]) -> None:
        for split, own in {**stems, "trainval": sorted([*stems["train"], *stems["val"]])}.items():
            if own:
                with atomic_write(self.folder / _LISTS / "Main" / f"{split}.txt") as file:
                    file.write("".join(f"{stem}\n" for stem in own).encode())
