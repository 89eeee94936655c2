"""What an ``Augment`` does to images in training, as its settings tell."""

from .settings import Settings

# Each setting that turns a step on, with the value at which that is off.
_MOVING = {
    **dict.fromkeys(["degrees", "flip", "vertical_flip", "perspective", "elastic_amplitude"], 0),
    **{"max_shift": (0, 0), "shear": (0, 0), "max_zoom": (1, 1), "crop_area": None},
    **{"policy": None, "mixup": 0, "cutmix": 0},
}
_IN_PLACE = {
    **dict.fromkeys(["color_offset", "color_gain", "brightness", "contrast", "saturation", "hue"], 0),
    **dict.fromkeys(["grayscale", "solarize", "blur", "low_resolution", "crop_pad", "erase"], 0),
    "color_ramp": (0, 0),
}


def moves_at_random(settings: Settings) -> bool:
    """Whether training may put a pixel elsewhere than evaluation does."""
    return any(getattr(settings, name) != off for name, off in _MOVING.items())


def distorts(settings: Settings) -> bool:
    """Whether training may give other images than evaluation does."""
    return moves_at_random(settings) or any(getattr(settings, x) != off for x, off in _IN_PLACE.items())
