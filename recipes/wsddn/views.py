"""The scales and flips in which the detector sees a photo."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .photos import Photo


class View(NamedTuple):
    """A file at ``size`` = (H, W). Equal views have equal features."""

    path: Path
    size: tuple[int, int]
    mirrored: bool


@dataclass(frozen=True)
class Scales:
    """Brings a photo's shorter side to one of ``sides``, or less if the longer would pass ``longest``.

    Sides are rounded to twice the backbone's ``stride``. Photos of like shape then get the same size, and
    go through the backbone together without padding.
    """

    sides: Sequence[int]
    longest: int
    stride: int

    def view(self, photo: Photo, side: int, mirrored: bool) -> View:
        zoom, step = min(side / min(photo.size), self.longest / max(photo.size)), 2 * self.stride
        height, width = (max(1, round(length * zoom / step)) * step for length in photo.size)
        return View(photo.path, (height, width), mirrored)
