"""The built-in set: coloured shapes on cluttered ground, the same in every run."""

import atexit
import functools
import itertools
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..errors import UserError
from .annotations.collection import Collection
from .photos import GroundTruth, Photo

_COLOURS = {"ball": (215, 60, 50), "crate": (225, 190, 60), "tent": (60, 110, 225)}
_TRAIN, _VAL = 320, 64
_SIZES = ((64, 80), (80, 64), (64, 96))
_SMALLEST, _LARGEST = 16, 36  # an object's sides


@functools.cache
def built_in_scenes() -> tuple[Collection, list[np.ndarray]]:
    """Write the scenes to a temporary folder, and give them with the proposals of train and then val."""
    folder = Path(tempfile.mkdtemp(prefix="fulgurite-scenes-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    rng, photos = np.random.default_rng(0), []
    for number in range(_TRAIN + _VAL):
        size, name = _SIZES[number % len(_SIZES)], f"scene{number:03}.png"
        image, truth = draw_scene(size, rng)
        image.save(folder / name, compress_level=1)
        photos.append(Photo(folder / name, name, name, size, tuple(sorted(truth.labels.tolist())), truth))
    collection = Collection(list(_COLOURS), photos[:_TRAIN], photos[_TRAIN:], folder, [1, 2, 3])
    return collection, [sliding_windows(photo.size) for photo in photos]


def refuse_drawn_boxes(data: Mapping[str, Any]) -> None:
    if data["boxes"]:
        raise UserError("data.boxes needs data.root: the photos that they are drawn in, and the others.")


def draw_scene(size: tuple[int, int], rng: np.random.Generator) -> tuple[Image.Image, GroundTruth]:
    """Draw up to two objects of different classes, side by side, among grey stripes."""
    height, width = size
    ground = rng.integers(70, 150, (4, 5, 1)) + rng.integers(-12, 12, (4, 5, 3))
    image = Image.fromarray(ground.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    for _ in range(5):
        canvas.line(
            (rng.random(4) * (width, height, width, height)).tolist(), (int(rng.integers(256)),) * 3, 2
        )
    labels = rng.permutation(len(_COLOURS))[: rng.choice(3, p=(0.1, 0.5, 0.4))]
    along = int(height > width)  # the longer axis has a half for each object
    room = np.array([width, height]) // (2 - along, 1 + along)
    boxes = np.zeros((len(labels), 4), np.float32)
    for box, label, half in zip(boxes, labels, rng.permutation(2), strict=False):
        sides = rng.integers(_SMALLEST, _LARGEST + 1, 2)
        corner = rng.integers(0, room - sides + 1) + half * room * (1 - along, along)
        box[:] = *corner, *(corner + sides)
        name = list(_COLOURS)[label]
        colour = tuple((_COLOURS[name] + rng.integers(-25, 25, 3)).tolist())
        left, top, right, bottom = (box - (0, 0, 1, 1)).tolist()
        if name == "tent":
            canvas.polygon([(left, bottom), ((left + right) / 2, top), (right, bottom)], colour)
        else:
            (canvas.ellipse if name == "ball" else canvas.rectangle)((left, top, right, bottom), colour)
    return image, GroundTruth(boxes, labels.astype(np.int64), np.zeros(len(labels), bool))


@functools.cache
def sliding_windows(size: tuple[int, int]) -> np.ndarray:
    """Sliding-window proposals ``[R, 4]``, from far smaller than any object to far larger."""

    def spans(length: int, side: int) -> list[tuple[float, float]]:
        starts = np.linspace(0, length - side, round((length - side) / max(8, side / 3)) + 1)
        return [(start, start + side) for start in starts]

    shapes = [(10, 10), (20, 20), (20, 30), (30, 20), (30, 30), (44, 44), (60, 60)]
    boxes = [
        (x1, y1, x2, y2)
        for tall, wide in shapes
        for (y1, y2), (x1, x2) in itertools.product(spans(size[0], tall), spans(size[1], wide))
    ]
    return np.array(boxes, np.float32)
