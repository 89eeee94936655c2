"""Draw boxes, class maps and CSCM's weights over thumbnails."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from fulgurite.data.images.decode import UnreadableImageError, decode_upright

from ...tracking.boxes import draw_boxes, draw_outline
from ...tracking.overlays import Box, Overlay
from ...tracking.plots import captioned_sheet
from ..photos import Detections, Photo
from .thresholds import above_thresholds

BEST, WORST = (0, 230, 230), (255, 90, 0)  # apart for the colour-blind too
WHITE = (255, 255, 255)
_SIDE, _COLUMNS, _EXAMPLES = 320, 4, 16
_MAX_DRAWN, _MAX_WEIGHTS = 12, 3  # boxes on one tile


def thumbnail(photo: Photo, side: int) -> Image.Image:
    """Decode the photo at most ``side`` pixels long, without reading a large JPEG at full size."""
    height, width = (max(1, round(length * min(1, side / max(photo.size)))) for length in photo.size)
    return decode_upright(str(photo.path), (height, width)).resize((width, height), Image.Resampling.BILINEAR)


def scale_boxes(
    image: Image.Image,
    photo: Photo,
    class_names: Sequence[str],
    boxes: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray | None = None,
) -> list[Box]:
    """Scale ``boxes`` ``[N, 4]`` from the pixels of ``photo`` to those of ``image``, a resized copy."""
    corners = (boxes * np.tile(np.divide(image.size, photo.size[::-1]), 2)).tolist()
    values = [None] * len(labels) if scores is None else scores.tolist()
    return [
        Box(box, label, class_names[label], score)
        for box, label, score in zip(corners, labels.tolist(), values, strict=True)
    ]


def examples(
    class_names: Sequence[str], photos: Sequence[Photo], found: Sequence[Detections], thresholds: np.ndarray
) -> list[Overlay]:
    """Choose evenly spaced photos, with their boxes above the thresholds and their annotated ones."""
    overlays = []
    for place in np.linspace(0, len(photos), min(len(photos), _EXAMPLES), endpoint=False, dtype=int):
        photo, kept = photos[place], above_thresholds(found[place], thresholds)
        try:
            image = _tile(thumbnail(photo, _SIDE))
        except UnreadableImageError:  # gone since it was scored, which is no reason to end a run
            continue
        layers = {"found": scale_boxes(image, photo, class_names, kept.boxes, kept.labels, kept.scores)}
        if truth := photo.truth:
            layers["annotated"] = scale_boxes(image, photo, class_names, truth.boxes, truth.labels)
        square = Image.new("RGB", (_SIDE, _SIDE), "white")  # wandb wants a gallery's images of one size
        square.paste(image)
        tags = ", ".join(class_names[tag] for tag in photo.tags) or "none"
        overlays.append(Overlay(square, f"{photo.name}\ntags: {tags}", layers))
    return overlays


def detection_sheet(overlays: Sequence[Overlay]) -> Image.Image:
    tiles = [overlay.image.copy() for overlay in overlays]
    for tile, overlay in zip(tiles, overlays, strict=True):
        for box in overlay.layers.get("annotated", ()):
            draw_outline(tile, box.corners, WHITE, 1)
        draw_boxes(tile, overlay.layers["found"][:_MAX_DRAWN])
    title = f"Up to {_MAX_DRAWN} boxes above their class's threshold"
    title += "; annotated ones in white" * any("annotated" in overlay.layers for overlay in overlays)
    return sheet(title, tiles, [overlay.caption for overlay in overlays])


def map_tile(image: Image.Image, values: np.ndarray) -> Image.Image:
    """Lay a class map, ``[h, w]`` from 0 to 1, over the whole of the image."""
    from matplotlib import colormaps

    tile, heat = _tile(image), Image.fromarray(np.nan_to_num(values).astype(np.float32))
    colours = colormaps["inferno"](np.asarray(heat.resize(tile.size, Image.Resampling.BILINEAR)), bytes=True)
    return Image.blend(tile, Image.fromarray(colours).convert("RGB"), 0.6)


def weight_tile(image: Image.Image, boxes: np.ndarray, weights: np.ndarray) -> Image.Image:
    """Outline the ``boxes`` ``[R, 4]``, in pixels, with the highest positive and lowest negative weights."""
    tile = _tile(image)
    scale = np.tile(np.divide(tile.size, image.size), 2)
    for colour, strength in ((WORST, -weights), (BEST, weights)):
        strongest = np.argsort(-strength, kind="stable")[:_MAX_WEIGHTS]
        for place, index in enumerate(strongest[strength[strongest] > 0]):
            draw_outline(tile, boxes[index] * scale, colour, 1 if place else 3)
    return tile


def sheet(title: str, tiles: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    lines = [caption.split("\n", 1) for caption in captions]
    return captioned_sheet(title, [np.asarray(tile) for tile in tiles], lines, columns=_COLUMNS, side=_SIDE)


def _tile(image: Image.Image) -> Image.Image:
    """A copy of a tile's length, so that lines are drawn at their final width."""
    width, height = (max(1, round(length * _SIDE / max(image.size))) for length in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)
