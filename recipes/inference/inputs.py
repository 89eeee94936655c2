"""List and decode the images that ``predict`` is given, a batch at a time, with their names."""

import itertools
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError
from fulgurite.data.images.formats import IMAGE_SUFFIXES

from ..config.planning import Plan
from ..data.faces.aligned import NO_FACE, find_and_choose
from ..data.faces.choice import Embed
from ..data.faces.kinds import Alignment
from ..data.images.convert import to_rgb_array
from ..data.images.sizes import ImageSizes
from ..data.loading.parallel import count_workers, map_images
from ..data.sources.files import ImageFiles
from ..data.sources.landmarks import Landmarks
from ..data.sources.layouts import existing_path, find_images, find_rec
from ..data.sources.listing import files_below
from ..errors import UserError
from ..system.spreadsheet import to_csv
from .arguments import typed_keys

log = logging.getLogger(__name__)

DESCRIPTION, UNREADABLE = "predict.json", "unreadable.csv"
_MAX_WARNINGS = 10


def alignment_of(plan: Plan) -> Alignment:
    """``data.align``, with what the model was trained on. A run without that record aligns nothing."""
    data, checkpoint = plan.config["data"], plan.checkpoint
    kind = data.get("kind")
    if checkpoint and not checkpoint.is_bare and "data.kind" not in checkpoint.values:
        kind = kind or "other"
    if kind == "other" and typed_keys(plan, "data.align") and not typed_keys(plan, "data.kind"):
        kind = None
    return Alignment(data.get("align", False), ImageSizes.of(plan.config).decoded, kind)


class Inputs:
    """The images that ``input`` names, aligned by the table ``landmarks``, or else as ``data.align`` says.

    ``embed`` chooses among the faces of a photo in a subfolder, which is taken for a person's.
    """

    def __init__(self, plan: Plan, landmarks: str | None = None, embed: Embed | None = None) -> None:
        config, data = plan.config, plan.config["data"]
        self._batch_size = data["batch_size"]
        self._workers = count_workers(data["num_workers"])
        self._source = existing_path(config["input"], "input")
        self.files = files = find_inputs(self._source)
        points = None
        if landmarks:
            table = Landmarks(existing_path(landmarks, "landmarks"))
            points = table.require(map(files.path, range(len(files))), spare=len(files) - 1)
        self._failures: list[tuple[str, str]] = []
        self._usable, sizes = files, ImageSizes.of(config)
        self.are_photos = not landmarks and alignment_of(plan).applies_to(files)
        if self.are_photos:
            self._usable = aligned = find_and_choose(_by_folder(files), self._workers, sizes.decoded, embed)
            for name, reason in (dict.fromkeys(aligned.faceless, NO_FACE) | aligned.unreadable).items():
                self._skip(name, reason)
        self._decode = partial(_decode, self._usable, sizes, points)

    def batches(self) -> Iterator[tuple[list[str], np.ndarray]]:
        """The readable images in order: their names, and uint8 ``[B, H, W, 3]``."""
        files, size = self._usable, self._batch_size
        decoded = enumerate(
            map_images(
                self._decode,
                range(len(files)),
                self._workers,
                "Predicting",
                prefetch=files.prefetch,
                chunk_size=None if self.are_photos else size,
            )
        )
        while chunk := list(itertools.islice(decoded, size)):
            names, pixels = [], []
            for index, image in chunk:
                if isinstance(image, UnreadableImageError):
                    self._skip(files.name(index), str(image))
                else:
                    names.append(files.name(index))
                    pixels.append(image)
            if names:
                yield names, np.stack(pixels)
        if len(self._failures) == len(self.files):
            name, reason = self._failures[0]
            cure = "\nTo take the images as they are, add data.align=false." * (reason == NO_FACE)
            raise UserError(f"No image in {self._source} can be used. The first is {name}: {reason}.{cure}")

    def _skip(self, name: str, reason: str) -> None:
        self._failures.append((name, reason))
        if len(self._failures) <= _MAX_WARNINGS:
            log.warning("Skipping %s: %s.", name, reason)

    def report_unreadable(self, folder: Path) -> dict[str, Any]:
        """List the images that were left out, and give the description's entries about the input."""
        if skipped := len(self._failures):
            (folder / UNREADABLE).write_bytes(to_csv(("file", "reason"), self._failures))
            log.warning("%d of %d images were left out. %s lists them.", skipped, len(self.files), UNREADABLE)
        read = len(self.files) - skipped
        return {"image_folder": str(self.files.folder), "images": read, "unreadable": skipped}


def require_finite(values: np.ndarray, names: list[str]) -> None:
    """Refuse NaN or infinite outputs. ``values`` has a row for each name."""
    if len(broken := np.flatnonzero(~np.isfinite(values).all(1))):
        raise UserError(
            f"The model's output for {names[broken[0]]} is not finite.\n"
            "Try trainer.precision=32-true or, if training diverged, an earlier checkpoint."
        )


def _decode(files: ImageFiles, sizes: ImageSizes, points: np.ndarray | None, index: int) -> np.ndarray:
    if points is None:
        return files.read(index, sizes.decoded, sizes.fit)
    return to_rgb_array(files.encoded(index), sizes, points[index])


def _by_folder(files: ImageFiles) -> ImageFiles:
    """Label each image by its folder. One that lies in the input itself stands alone."""
    if files.packed_in:
        return files
    names = map(files.name, range(len(files)))
    return ImageFiles(files.folder, ((name, name.rpartition("/")[0] or name) for name in names))


def find_inputs(source: Path) -> ImageFiles:
    """An image, RecordIO, or a folder's images at any depth."""
    if not len(files := _find(source)):
        raise UserError(f"{source} holds no images. Give an image, or a folder of them.")
    return files


def _find(source: Path) -> ImageFiles:
    if rec := find_rec(source):
        return find_images(rec)
    if not source.is_dir():
        return ImageFiles(source.parent, [(source.name, "")])
    names = files_below(source)
    if others := [name for name in names if not name.lower().endswith(IMAGE_SUFFIXES)]:
        log.info("Passing over %d files that are not named as images, such as %s.", len(others), others[0])
    return ImageFiles(source, ((name, "") for name in names if name.lower().endswith(IMAGE_SUFFIXES)))
