"""The images that ``predict`` is given, decoded a batch at a time and kept in step with their names."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.planning import Plan
from ..data.images.convert import pixels_of
from ..data.images.decode import IMAGE_SUFFIXES, UnreadableImageError
from ..data.images.sizes import ImageSizes
from ..data.loading.parallel import count_workers, in_tasks
from ..data.sources.files import ImageFiles
from ..data.sources.layouts import existing_path, files_below, find_images, find_rec
from ..data.tables.landmarks import read_landmarks
from ..errors import UserError
from ..system.spreadsheet import to_csv

log = logging.getLogger(__name__)

DESCRIPTION, UNREADABLE = "predict.json", "unreadable.csv"
_MOST_WARNINGS = 10


class _Batch(NamedTuple):
    names: list[str]
    pixels: list[np.ndarray]  # arrays go back through a pipe, as containers have little shared memory
    failures: list[tuple[str, str]]


@dataclass(frozen=True)
class _Decoder:
    files: ImageFiles
    image_sizes: ImageSizes
    points: np.ndarray | None

    def __call__(self, indices: list[int]) -> _Batch:
        batch = _Batch([], [], [])
        self.files.prefetch(indices)
        for index in indices:
            try:
                if self.points is None:
                    pixels = self.files.read(index, self.image_sizes.decoded, self.image_sizes.fit)
                else:
                    pixels = pixels_of(self.files.encoded(index), self.image_sizes, self.points[index])
            except UnreadableImageError as error:
                batch.failures.append((self.files.name(index), str(error)))
            else:
                batch.names.append(self.files.name(index))
                batch.pixels.append(pixels)
        return batch


class Inputs:
    """What ``input`` names, with its ``landmarks`` if there are any."""

    def __init__(self, plan: Plan) -> None:
        config, data = plan.config, plan.config["data"]
        self._batch_size = data["batch_size"]
        self._workers = count_workers(data["num_workers"])
        self._source = existing_path(config["input"], "input")
        self.files = files = _find(self._source)
        if not len(files):
            raise UserError(f"{self._source} holds no images. Give an image, or a folder of them.")
        points = None
        if config.get("landmarks"):  # a key of the face recipe alone
            table = read_landmarks(existing_path(config["landmarks"], "landmarks"))
            points = table.require(map(files.path, range(len(files))), spare=len(files) - 1)
        self._decoder = _Decoder(files, ImageSizes.of(config), points)
        self._failures: list[tuple[str, str]] = []

    def batches(self) -> Iterator[tuple[list[str], np.ndarray]]:
        """The readable images in order: their names, and uint8 ``[B, H, W, 3]``."""
        count = len(self.files)
        decoded = in_tasks(self._decoder, range(count), self._workers, "Predicting", self._batch_size)
        for names, pixels, failures in decoded:
            for failure in failures[: max(0, _MOST_WARNINGS - len(self._failures))]:
                log.warning("Skipping %s: %s.", *failure)
            self._failures += failures
            if names:
                yield names, np.stack(pixels)
        if len(self._failures) == count:
            name, reason = self._failures[0]
            raise UserError(f"No image in {self._source} can be used. The first is {name}: {reason}.")

    def account(self, folder: Path) -> dict[str, Any]:
        """List the images that were left out, and give the description's entries about the input."""
        if skipped := len(self._failures):
            (folder / UNREADABLE).write_bytes(to_csv(("file", "reason"), self._failures))
            log.warning("%d of %d images were left out. %s lists them.", skipped, len(self.files), UNREADABLE)
        read = len(self.files) - skipped
        return {"image_folder": str(self.files.folder), "images": read, "unreadable": skipped}


def require_finite(values: np.ndarray, names: list[str]) -> None:
    """``values`` has a row for each name."""
    if len(broken := np.flatnonzero(~np.isfinite(values).all(1))):
        raise UserError(
            f"The model's output for {names[broken[0]]} is not finite.\n"
            "Try trainer.precision=32-true or, if training diverged, an earlier checkpoint."
        )


def _find(source: Path) -> ImageFiles:
    if rec := find_rec(source):
        return find_images(rec)
    if not source.is_dir():
        return ImageFiles(source.parent, [(source.name, "")])
    names = files_below(source)
    if others := [name for name in names if not name.lower().endswith(IMAGE_SUFFIXES)]:
        log.info("Passing over %d files that are not named as images, such as %s.", len(others), others[0])
    return ImageFiles(source, ((name, "") for name in names if name.lower().endswith(IMAGE_SUFFIXES)))
