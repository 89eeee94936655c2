"""The sizes that an image passes through on its way from a file to the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ...settings import MAX_IMAGE_SIDE, Fit


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    """``(H, W)`` from a setting that is those two, or one number for both."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


@dataclass(frozen=True)
class ImageSizes:
    """Files are brought to ``decoded`` = (H, W) as ``fit`` says, and then augmented to ``model_input``."""

    decoded: tuple[int, int]
    model_input: tuple[int, int]
    fit: Fit

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From ``data.image_size``. Without ``data.fit`` and ``data.oversample``, images are stretched."""
        data, augment = config["data"], config["augment"]
        size, fit = height_and_width(data["image_size"]), data.get("fit", "stretch")
        if augment.get("size") is not None:
            return cls(size, height_and_width(augment["size"]), fit)
        scale = min(data.get("oversample", 1), MAX_IMAGE_SIDE / max(size)) if augment.get("crop_area") else 1
        return cls((round(size[0] * scale), round(size[1] * scale)), size, fit)
