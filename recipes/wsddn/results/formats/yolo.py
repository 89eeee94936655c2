"""Write a YOLO set as Ultralytics reads it: ``data.yaml``, and ``labels/`` that mirrors ``images/``."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import yaml

from ....system.output_folder import atomic_write
from ...photos import Photo
from .common import DESCRIPTION, Box


@dataclass(frozen=True)
class YoloSet:
    folder: Path
    class_names: Sequence[str]

    def paths(self, name: PurePosixPath, split: str) -> tuple[Path, Path]:
        """A photo's image and its labels."""
        return self.folder / "images" / split / name, self.folder / "labels" / split / f"{name.stem}.txt"

    def labels(self, photo: Photo, name: PurePosixPath, boxes: Iterable[Box]) -> bytes:
        """A row a box: its class, and its centre and size in shares of the photo."""
        (height, width), rows = photo.size, []
        for label, _, x1, y1, x2, y2 in boxes:
            shares = ((x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height)
            rows.append(f"{label} {' '.join(f'{share:.7f}' for share in shares)}\n")
        return "".join(rows).encode()

    def write_splits(self, stems: Mapping[str, Sequence[str]]) -> None:
        """Without a ``path``, the set is wherever ``data.yaml`` lies. Ultralytics insists on a ``val``."""
        splits = {"train": "images/train", "val": "images/val" if stems["val"] else "images/train"}
        content = splits | {"nc": len(self.class_names), "names": dict(enumerate(self.class_names))}
        with atomic_write(self.folder / "data.yaml") as file:
            file.write(
                f"# {DESCRIPTION}\n{yaml.safe_dump(content, sort_keys=False, allow_unicode=True)}".encode()
            )
