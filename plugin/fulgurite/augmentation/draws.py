"""Draw an ``Augment``'s parameters. Launches are the cost here, so the common distortions take only one.

Later settings draw after earlier ones, so that turning one on leaves the others' draws as they were.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.augment.colors import NEUTRAL
from ..ops.augment.constants import device_constant
from ..ops.augment.elastic import elastic_field
from ..ops.augment.image_list import Shapes, upload
from ..ops.augment.policy import MAGNITUDE_BINS
from ..ops.augment.random_boxes import random_boxes, random_mixes
from ..ops.augment_params import JITTER, PackedParams
from ..ops.backend import working_dtype
from . import homographies
from .windows import fitted_windows

if TYPE_CHECKING:
    from .module import Augment

Pair = tuple[float, float]
Fields = Iterator[tuple[str, Tensor]]


def fit_of(augment: "Augment", shapes: Shapes) -> str | None:
    """How a whole image reaches the output's size. None leaves it at its own."""
    if isinstance(shapes.sizes, tuple):
        return augment.fit or ("stretch" if augment.resize else None)
    return augment.fit or "crop"


class Draws:
    """One batch's random numbers, for images of these ``shapes`` and an output of ``size``."""

    def __init__(
        self, augment: "Augment", shapes: Shapes, size: tuple[int, int], generator: torch.Generator | None
    ) -> None:
        self.augment, self.shapes, self.size, self.generator = augment, shapes, size, generator
        self.count, self.device, self.dtype = shapes.count, shapes.like.device, working_dtype(shapes.like)
        self.sizes = upload(shapes.sizes, shapes.like) if isinstance(shapes.sizes, Tensor) else shapes.sizes
        self.distorted: Tensor | None = None  # None is all images

    def neutral(self) -> PackedParams:
        """The parameters of eval mode."""
        row = device_constant(_neutral_row, self.dtype, self.shapes.like, self.shapes.channels)
        return PackedParams(row.repeat(self.count, 1), None, dict(self._fitted()))

    def random(self) -> PackedParams:
        augment, shapes, size = self.augment, self.shapes, self.size
        geometry = augment.degrees, augment.max_shift, augment.max_zoom, augment.flip
        color = augment.color_offset, augment.color_gain, augment.color_ramp
        ranges = device_constant(_ranges, self.dtype, shapes.like, *geometry, *color, shapes.channels)
        shape = self.count, ranges.shape[0]
        noise = torch.randn(shape, dtype=self.dtype, device=self.device, generator=self.generator)
        fields = {}
        if augment.elastic_amplitude:
            elastic = augment.elastic_amplitude, augment.elastic_radius
            fields["displacement"] = elastic_field(self.count, size, *elastic, self.device, self.generator)
        if augment.crop_area:
            fields["window"] = random_boxes(
                self._uniform(4), self.sizes, augment.crop_area, augment.crop_aspect
            )
        elif fit_of(augment, shapes):
            fields.update(self._fitted())
        if augment.erase:
            bounds = augment.erase_area, augment.erase_aspect
            fields["erase"] = random_boxes(self._uniform(4), size, *bounds, self._uniform(), augment.erase)
        draws = PackedParams(noise, ranges, fields)
        if augment.probability < 1:
            self.distorted = self._uniform() < augment.probability
            draws = draws.where(self.distorted, self.neutral())
        for more in (self._homography, self._degradations, self._policy, self._colors, self._mixing):
            draws.fields.update(more())
        return draws

    def _fitted(self) -> list[tuple[str, Tensor]]:
        fit, sizes = fit_of(self.augment, self.shapes), self.sizes
        if fit is None:
            return []
        if not isinstance(sizes, Tensor):
            sizes = device_constant(_column, self.dtype, self.shapes.like, *sizes).expand(2, self.count)
        return [("window", fitted_windows(sizes, self.size, fit, self.augment.crop_fraction))]

    def _homography(self) -> Fields:
        augment, factors = self.augment, []
        if augment.shear[0] or augment.shear[1]:
            x, y = (self._sometimes(1, self._between(-a, a), 0) for a in map(math.radians, augment.shear))
            factors.append(homographies.shears(x, y, self.size))
        if augment.perspective:
            moved = homographies.perspectives(self._uniform(2, 4) * (augment.perspective / 2), self.size)
            identity = torch.eye(3, dtype=self.dtype, device=self.device)
            factors.append(self._sometimes(augment.perspective_probability, moved, identity))
        if augment.vertical_flip:
            flipped = self._happens(augment.vertical_flip).to(self.dtype)
            factors.append(homographies.vertical_flips(flipped, self.size[0]))
        while len(factors) > 1:
            factors[:2] = [homographies.product(*factors[:2])]
        if factors:
            yield "homography", factors[0]

    def _degradations(self) -> Fields:
        augment, (height, width) = self.augment, self.size
        if augment.crop_pad:
            boxes = random_boxes(self._uniform(4), self.size, augment.crop_pad_area, (3 / 4, 4 / 3))
            whole = device_constant(_column, self.dtype, self.shapes.like, 0, 0, width, height).T
            yield "keep", self._sometimes(augment.crop_pad, boxes, whole)
        if augment.low_resolution:
            scales = self._between(*augment.low_resolution_scale)
            yield "resolution", self._sometimes(augment.low_resolution, scales, 1)
        if augment.blur:
            yield "blur", self._sometimes(augment.blur, self._between(*augment.blur_sigma), 0)

    def _policy(self) -> Fields:
        augment = self.augment
        if augment.policy is None:
            return
        if augment.policy == "trivial":
            count, choices = 1, device_constant(_trivial_augment, self.dtype, self.shapes.like)
        else:
            settings = augment.policy_magnitude, *self.size
            count, choices = (
                augment.policy_ops,
                device_constant(_rand_augment, self.dtype, self.shapes.like, *settings),
            )
        picks = torch.randint(len(choices), (self.count, count), device=self.device, generator=self.generator)
        yield "policy", self._sometimes(1, F.embedding(picks, choices), 0)

    def _colors(self) -> Fields:
        augment = self.augment
        spreads = augment.brightness, augment.contrast, augment.saturation, augment.hue
        if any(spreads):
            ranges = device_constant(_jitter, self.dtype, self.shapes.like, *spreads)
            least, widths, neutral = ranges.unsqueeze(2).unbind()
            factors = least.addcmul(widths, self._uniform(4))
            if augment.jitter_probability < 1 or self.distorted is not None:
                factors = factors.where(self._happens(augment.jitter_probability), neutral)
            yield from itertools.compress(zip(JITTER, factors.unbind(), strict=True), spreads)
            yield "order", self._uniform(4).view(-1, 4)
        if augment.grayscale:
            yield "grayscale", self._happens(augment.grayscale)
        if augment.solarize:
            never = torch.full((self.count,), math.inf, dtype=self.dtype, device=self.device)
            yield "solarize", never.masked_fill(self._happens(augment.solarize), augment.solarize_threshold)

    def _mixing(self) -> Fields:
        augment = self.augment
        if augment.mixes:
            settings = augment.mixup, augment.cutmix, augment.mix_probability
            share, boxes = random_mixes(self._uniform(6), self.size, *settings)
            yield "mix", self._sometimes(1, share, 0)
            if augment.cutmix:
                yield "cutmix", self._sometimes(1, boxes, 0)

    def _uniform(self, *rows: int) -> Tensor:
        return torch.rand(*rows, self.count, dtype=self.dtype, device=self.device, generator=self.generator)

    def _between(self, least: float, most: float) -> Tensor:
        values = torch.empty(self.count, dtype=self.dtype, device=self.device)
        return values.uniform_(least, most, generator=self.generator)

    def _happens(self, chance: float) -> Tensor:
        hits = self._uniform() < chance
        return hits if self.distorted is None else hits & self.distorted

    def _sometimes(self, chance: float, values: Tensor, otherwise: Tensor | float) -> Tensor:
        """Keep each distorted image's ``values`` with this chance."""
        hits = self.distorted if chance == 1 else self._happens(chance)
        return values if hits is None else values.where(hits.view(-1, *[1] * (values.dim() - 1)), otherwise)


def _column(*values: float) -> list[tuple[float]]:
    return [(value,) for value in values]


def _neutral_row(channels: int) -> list[tuple[float, ...]]:
    """Give the row of the table that changes nothing."""
    return [(0, 0, 0, 1, 1, 0, *(0, 0, 0, 0) * channels)]


def _ranges(
    degrees: float,
    shift: Pair,
    zoom: Pair,
    flip: float,
    offset: float,
    gain: float,
    ramp: Pair,
    channels: int,
) -> list[Pair]:
    """Give the middle and the spread of each column of :class:`PackedParams`' table."""
    return [
        (0, math.radians(degrees)),
        *[(0, most) for most in shift],
        *[((most + 1 / most) / 2, (most - 1 / most) / 2) for most in zoom],
        (2 * flip - 1, float(0 < flip < 1)),  # above 0, which mirrors, with probability flip
        *[(0, offset), (0, gain), (0, ramp[1]), (0, ramp[0])] * channels,
    ]


def _jitter(brightness: float, contrast: float, saturation: float, hue: float) -> list[tuple[float, ...]]:
    """Give the least value of each, the width of its range, and the value that changes nothing."""
    ranges = [(max(1 - spread, 0), 1 + spread) for spread in (brightness, contrast, saturation)] + [
        (-hue, hue)
    ]
    return [tuple(least for least, _ in ranges), tuple(most - least for least, most in ranges), NEUTRAL]


def _trivial_augment() -> list[Pair]:
    return _policy_choices(
        range(MAGNITUDE_BINS), shear=0.99, shifts=(32, 32), degrees=135, factor=0.99, bits=2
    )


def _rand_augment(level: float, height: int, width: int) -> list[Pair]:
    shifts = width * 150 / 331, height * 150 / 331
    return _policy_choices([level], shear=0.3, shifts=shifts, degrees=30, factor=0.9, bits=4)


def _policy_choices(
    levels: Sequence[float], *, shear: float, shifts: Pair, degrees: float, factor: float, bits: int
) -> list[Pair]:
    """Give all equally likely pairs of an op's number and its magnitude, from the strongest magnitudes."""
    choices: list[Pair] = []
    for level, sign in itertools.product(levels, (1, -1)):
        share = level / (MAGNITUDE_BINS - 1)
        signed = [sign * share * most for most in (shear, shear, *shifts, degrees, *[factor] * 4)]
        choices += enumerate([0, *signed, round(8 - share * (8 - bits)), 1 - share, 0, 0])
    return choices
