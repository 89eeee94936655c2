"""Draw an ``Augment``'s parameters. Launches are the cost here, so the common distortions take only one.

Later settings draw after earlier ones, so that turning one on leaves the others' draws as they were.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..ops.augment.constants import device_constant
from ..ops.augment.elastic import elastic_field
from ..ops.augment.image_list import Shapes
from ..ops.augment.policy import MAGNITUDE_BINS, OPS
from ..ops.augment_params import PackedParams
from ..ops.backend import working_dtype
from . import homographies
from .boxes import cutmix_boxes, fitted_windows, random_boxes

if TYPE_CHECKING:
    from .module import Augment

Pair = tuple[float, float]
Fields = Iterator[tuple[str, Tensor]]


class Draws:
    """One batch's random numbers, for images of these ``shapes`` and an output of ``size``."""

    def __init__(
        self, augment: "Augment", shapes: Shapes, size: tuple[int, int], generator: torch.Generator | None
    ) -> None:
        self.augment, self.shapes, self.size, self.generator = augment, shapes, size, generator
        self.count, self.device, self.dtype = shapes.count, shapes.like.device, working_dtype(shapes.like)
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
                self._uniform(4), shapes.sizes, augment.crop_area, augment.crop_aspect
            )
        else:
            fields.update(self._fitted())
        if augment.erase:
            boxes = random_boxes(self._uniform(4), size, augment.erase_area, augment.erase_aspect)
            fields["erase"] = boxes * (self._uniform() < augment.erase)[:, None]
        draws = PackedParams(noise, ranges, fields)
        if augment.probability < 1:
            self.distorted = self._uniform() < augment.probability
            draws = draws.where(self.distorted, self.neutral())
        for more in (
            self._homography(),
            self._degradations(),
            self._policy(),
            self._colors(),
            self._mixing(),
        ):
            draws.fields.update(more)
        return draws

    def _fitted(self) -> list[tuple[str, Tensor]]:
        augment, sizes = self.augment, self.shapes.sizes
        if not isinstance(sizes, Tensor):
            if not (augment.fit or augment.resize):
                return []
            sizes = device_constant(_column, self.dtype, self.shapes.like, *sizes).expand(2, self.count)
        fit = augment.fit or ("crop" if isinstance(self.shapes.sizes, Tensor) else "stretch")
        return [("window", fitted_windows(sizes, self.size, fit, augment.crop_fraction))]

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
        is_trivial = augment.policy == "trivial"
        op, level, sign = self._uniform(3, 1 if is_trivial else augment.policy_ops)
        op = (op * len(OPS)).floor()
        level = (
            (level * MAGNITUDE_BINS).floor() if is_trivial else torch.full_like(op, augment.policy_magnitude)
        )
        table = device_constant(_magnitudes, self.dtype, self.shapes.like, is_trivial, *self.size)
        weakest, strongest, is_signed = table[op.long()].unbind(2)
        magnitude = weakest.lerp(strongest, level / (MAGNITUDE_BINS - 1))
        magnitude = torch.where(sign * is_signed >= 0.5, -magnitude, magnitude)
        yield "policy", self._sometimes(1, torch.stack([op.T, magnitude.T], 2), 0)

    def _colors(self) -> Fields:
        augment = self.augment
        spreads = [(name, getattr(augment, name)) for name in ("brightness", "contrast", "saturation", "hue")]
        if any(spread for _, spread in spreads):
            is_always = augment.jitter_probability == 1
            jittered = self.distorted if is_always else self._happens(augment.jitter_probability)
            for name, spread in spreads:
                if spread:
                    middle, least = (0, -spread) if name == "hue" else (1, max(1 - spread, 0))
                    factors = self._between(least, middle + spread)
                    yield name, factors if jittered is None else factors.where(jittered, middle)
            yield "order", self._uniform(4).view(-1, 4)
        if augment.grayscale:
            yield "grayscale", self._happens(augment.grayscale)
        if augment.solarize:
            never = torch.full((self.count,), math.inf, dtype=self.dtype, device=self.device)
            yield "solarize", never.masked_fill(self._happens(augment.solarize), augment.solarize_threshold)

    def _mixing(self) -> Fields:
        augment, (height, width) = self.augment, self.size
        if not augment.mixes:
            return
        share = self._beta(augment.mixup or augment.cutmix)
        mixed = self._happens(augment.mix_probability)
        if augment.cutmix:
            is_cut = self._uniform() < 0.5 if augment.mixup else mixed
            boxes = cutmix_boxes(
                self._uniform(2), self._beta(augment.cutmix) if augment.mixup else share, self.size
            )
            share = torch.where(is_cut, (boxes[:, 2:] - boxes[:, :2]).prod(1) / (height * width), share)
            yield "cutmix", boxes * (is_cut & mixed)[:, None]
        yield "mix", share * mixed

    def _uniform(self, *rows: int) -> Tensor:
        return torch.rand(*rows, self.count, dtype=self.dtype, device=self.device, generator=self.generator)

    def _between(self, least: float, most: float) -> Tensor:
        values = torch.empty(self.count, dtype=self.dtype, device=self.device)
        return values.uniform_(least, most, generator=self.generator)

    def _beta(self, alpha: float) -> Tensor:
        """Draw from Beta(α, α), which torch does not with a generator: through Student's t of 2α degrees."""
        radius, turn = self._uniform(2)
        t = (radius.log() / -alpha).expm1().sqrt() * (turn * (2 * math.pi)).cos()
        return (1 + t.atan().sin()) / 2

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


def _magnitudes(is_trivial: bool, height: int, width: int) -> list[tuple[float, float, bool]]:
    """For each of ``OPS``: its weakest and strongest magnitude as published, and whether it has a sign."""
    shear, degrees, factor, bits = (0.99, 135, 0.99, 2) if is_trivial else (0.3, 30, 0.9, 4)
    shifts = (32, 32) if is_trivial else (width * 150 / 331, height * 150 / 331)
    signed = [(0.0, float(most), True) for most in (shear, shear, *shifts, degrees, *[factor] * 4)]
    return [(0, 0, False), *signed, (8, bits, False), (1, 0, False), (0, 0, False), (0, 0, False)]
