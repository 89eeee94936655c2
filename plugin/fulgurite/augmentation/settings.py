"""Check and hold the settings of ``Augment``, whose docstring describes them."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from ..ops.augment.canvas import canvas_size
from ..ops.augment.images import check_output_settings
from ..ops.augment.policy import MAGNITUDE_BINS
from ..ops.checks import (
    check_choice,
    check_count,
    check_flag,
    check_number,
    checked_numbers,
    checked_pair,
    checked_range,
)

_MAX_RADIUS, _MAX_SHEAR = 10_000, 89


class Settings(nn.Module):
    def __init__(
        self,
        *,
        size: int | Sequence[int] | None = None,
        degrees: float = 0,
        max_shift: float | Sequence[float] = 0,
        max_zoom: float | Sequence[float] = 1,
        flip: float = 0,
        color_offset: float = 0,
        color_gain: float = 0,
        color_ramp: float | Sequence[float] = 0,
        elastic_amplitude: float = 0,
        elastic_radius: float = 1,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        dtype: torch.dtype | None = None,
        seed: int | None = None,
        resize: bool = False,
        crop_area: Sequence[float] | None = None,
        crop_aspect: Sequence[float] = (3 / 4, 4 / 3),
        padding: str = "zeros",
        erase: float = 0,
        erase_area: Sequence[float] = (0.02, 0.33),
        erase_aspect: Sequence[float] = (0.3, 3.3),
        probability: float = 1,
        fit: str | None = None,
        crop_fraction: float = 1,
        antialias: bool = True,
        vertical_flip: float = 0,
        shear: float | Sequence[float] = 0,
        perspective: float = 0,
        perspective_probability: float = 0.5,
        crop_pad: float = 0,
        crop_pad_area: Sequence[float] = (0.2, 1),
        low_resolution: float = 0,
        low_resolution_scale: Sequence[float] = (0.2, 1),
        policy: str | None = None,
        policy_ops: int = 2,
        policy_magnitude: float = 9,
        brightness: float = 0,
        contrast: float = 0,
        saturation: float = 0,
        hue: float = 0,
        jitter_probability: float = 1,
        grayscale: float = 0,
        blur: float = 0,
        blur_sigma: Sequence[float] = (0.1, 2),
        solarize: float = 0,
        solarize_threshold: float = 0.5,
        mixup: float = 0,
        cutmix: float = 0,
        mix_probability: float = 1,
        views: int = 1,
    ) -> None:
        super().__init__()
        check_output_settings(dtype, padding, antialias)
        check_number("elastic_radius", elastic_radius, above=0, at_most=_MAX_RADIUS)
        check_number("crop_fraction", crop_fraction, above=0, at_most=1)
        check_count("policy_ops", policy_ops)
        check_count("views", views)
        if seed is not None:
            check_number("seed", seed)
        if policy is not None:
            check_choice("policy", policy, ("trivial", "rand"))

        self.size = None if size is None else canvas_size(size, ())
        self.fit = _checked_fit(fit, resize, crop_fraction)
        self.resize = resize or crop_area is not None
        self.crop_fraction, self.antialias, self.padding = crop_fraction, antialias, padding
        self.crop_area = None if crop_area is None else checked_range("crop_area", crop_area, at_most=1)
        self.crop_aspect = checked_range("crop_aspect", crop_aspect)

        self.degrees = _strength("degrees", degrees)
        self.max_shift = checked_pair("max_shift", max_shift, at_least=0)
        self.max_zoom = checked_pair("max_zoom", max_zoom, at_least=1)
        self.shear = checked_pair("shear", shear, at_least=0)
        _strength("shear", max(self.shear), _MAX_SHEAR)
        self.flip = _strength("flip", flip, 1)
        self.vertical_flip = _strength("vertical_flip", vertical_flip, 1)
        self.perspective = _strength("perspective", perspective, 1)
        self.perspective_probability = _strength("perspective_probability", perspective_probability, 1)
        self.elastic_amplitude = _strength("elastic_amplitude", elastic_amplitude)
        self.elastic_radius = elastic_radius

        self.color_offset = _strength("color_offset", color_offset)
        self.color_gain = _strength("color_gain", color_gain)
        self.color_ramp = checked_pair("color_ramp", color_ramp, at_least=0)
        self.brightness = _strength("brightness", brightness)
        self.contrast = _strength("contrast", contrast)
        self.saturation = _strength("saturation", saturation)
        self.hue = _strength("hue", hue, 0.5)
        self.jitter_probability = _strength("jitter_probability", jitter_probability, 1)
        self.grayscale = _strength("grayscale", grayscale, 1)
        self.solarize = _strength("solarize", solarize, 1)
        self.solarize_threshold = _strength("solarize_threshold", solarize_threshold, 1)
        self.policy, self.policy_ops = policy, policy_ops
        self.policy_magnitude = _strength("policy_magnitude", policy_magnitude, MAGNITUDE_BINS - 1)

        self.blur = _strength("blur", blur, 1)
        self.blur_sigma = checked_range("blur_sigma", blur_sigma, at_most=_MAX_RADIUS)
        self.low_resolution = _strength("low_resolution", low_resolution, 1)
        self.low_resolution_scale = checked_range("low_resolution_scale", low_resolution_scale, at_most=1)
        self.crop_pad = _strength("crop_pad", crop_pad, 1)
        self.crop_pad_area = checked_range("crop_pad_area", crop_pad_area, at_most=1)
        self.erase = _strength("erase", erase, 1)
        self.erase_area = checked_range("erase_area", erase_area, at_most=1)
        self.erase_aspect = checked_range("erase_aspect", erase_aspect)
        self.mixup, self.cutmix = _strength("mixup", mixup), _strength("cutmix", cutmix)
        self.mix_probability = _strength("mix_probability", mix_probability, 1)

        self.mean = None if mean is None else checked_numbers("mean", mean)
        self.std = None if std is None else checked_numbers("std", std, above=0)
        self.dtype, self.seed, self.views = dtype, seed, views
        self.probability = _strength("probability", probability, 1)
        self._draws = 0  # batches drawn so far from the stream of its own seed


def _strength(name: str, value: float, most: float = math.inf) -> float:
    check_number(name, value, at_least=0, at_most=most)
    return value


def _checked_fit(fit: str | None, resize: bool, crop_fraction: float) -> str | None:
    check_flag("resize", resize)
    if fit is not None:
        check_choice("fit", fit, ("crop", "pad", "stretch"))
    if resize and fit not in (None, "stretch"):
        raise ValueError(f"resize=True stretches the images, but fit is {fit!r}. Leave out resize.")
    fit = "stretch" if resize else fit
    if crop_fraction < 1 and fit not in (None, "crop"):
        raise ValueError(f'crop_fraction={crop_fraction} goes with fit="crop", but the fit is {fit!r}.')
    return "crop" if crop_fraction < 1 else fit
