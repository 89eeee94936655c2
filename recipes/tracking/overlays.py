"""Images with their boxes kept apart, for a viewer that filters them by class and score."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from PIL.Image import Image


class Box(NamedTuple):
    """``corners`` are x1, y1, x2, y2 in the pixels of the image shown. An annotated box has no score."""

    corners: Sequence[float]
    label: int
    name: str
    score: float | None = None

    @property
    def caption(self) -> str:
        return self.name if self.score is None else f"{self.name} {self.score:.2f}"


class Overlay(NamedTuple):
    """An image, and named layers of boxes."""

    image: Image
    caption: str
    layers: Mapping[str, Sequence[Box]]


def wandb_boxes(overlays: Sequence[Overlay]) -> list[dict[str, Any]]:
    """Each image's ``boxes`` argument for ``wandb.Image``. wandb keeps one list of names for them all."""
    names = {box.label: box.name for each in overlays for boxes in each.layers.values() for box in boxes}
    return [
        {
            layer: {"box_data": [_wandb_box(box) for box in boxes], "class_labels": names}
            for layer, boxes in overlay.layers.items()
            if boxes
        }
        for overlay in overlays
    ]


def _wandb_box(box: Box) -> dict[str, Any]:
    return {
        "position": dict(zip(("minX", "minY", "maxX", "maxY"), box.corners, strict=True)),
        "domain": "pixel",
        "class_id": box.label,
        "box_caption": box.caption,
        **({} if box.score is None else {"scores": {"score": box.score}}),
    }
