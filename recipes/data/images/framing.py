"""The sizes that an image passes through on its way from a file to the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, get_args

from ...errors import UserError
from .decode import Fit

MAX_IMAGE_SIDE = 4096
_MAX_OVERSAMPLE = 2  # beyond it, Augment's bilinear reads would skip pixels


def checked_size(value: object, key: str) -> tuple[int, int]:
    """``(H, W)`` from a setting that is those two, or one number for both."""
    sides = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(sides) != 2 or not all(type(side) is int and 1 <= side <= MAX_IMAGE_SIDE for side in sides):
        raise UserError(f"{key} is {value!r}. Give [height,width], each from 1 to {MAX_IMAGE_SIDE}.")
    return sides[0], sides[1]


@dataclass(frozen=True)
class Framing:
    """Files are brought to ``decoded`` = (H, W) as ``fit`` says, and the augmentation makes that ``seen``."""

    decoded: tuple[int, int]
    seen: tuple[int, int]
    fit: Fit

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From a job's settings. A recipe without ``data.fit`` and ``data.oversample`` just stretches."""
        data, augment = config["data"], config["augment"]
        if not isinstance(augment, Mapping):
            raise UserError(f"augment={augment} would replace a whole section. For none, use augment=none.")
        if "scales" in data:  # the detector, whose photos keep their shapes: a square holds any of them
            first = next(iter(data["scales"]), None) if isinstance(data["scales"], list) else data["scales"]
            if type(first) is not int or not 1 <= first <= MAX_IMAGE_SIDE:
                raise UserError(
                    f"data.scales is {data['scales']}. Give pixels, each from 1 to {MAX_IMAGE_SIDE}."
                )
            return cls((first, first), (first, first), "pad")
        size = checked_size(data["image_size"], "data.image_size")
        fit, oversample = data.get("fit", "stretch"), data.get("oversample", 1)
        if fit not in get_args(Fit):
            raise UserError(f"data.fit={fit} must be one of {', '.join(get_args(Fit))}.")
        if type(oversample) not in (int, float) or not 1 <= oversample <= _MAX_OVERSAMPLE:
            raise UserError(f"data.oversample={oversample} must be a number from 1 to {_MAX_OVERSAMPLE}.")
        if augment.get("size") is not None:
            return cls(size, checked_size(augment["size"], "augment.size"), fit)
        scale = min(oversample, MAX_IMAGE_SIDE / max(size)) if augment.get("crop_area") else 1
        return cls((round(size[0] * scale), round(size[1] * scale)), size, fit)
