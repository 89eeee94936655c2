"""Draw an augmentation for each image, on the images' device, and apply it."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .ops import annotations
from .ops.annotations import Annotations
from .ops.augment import augment, augment_packed, canvas_size, check_dtype, check_images
from .ops.augment_params import COLOR_START, AugmentParams, unpack
from .ops.backend import working_dtype
from .ops.checks import check_number
from .ops.constants import device_constants
from .ops.elastic import elastic_field
from .seeding import seeded_generator

_LARGEST_RADIUS = 10_000


class Augment(nn.Module):
    """Random colour, affine, elastic and flip distortion with a draw for each image, then normalisation.

    Every distortion is off until asked for. In eval mode the images are only centred on the canvas
    and normalised. The module has no parameters or buffers, so it adds nothing to a checkpoint and
    ``.half()`` leaves it exact.

    Args:
        size: Height and width of the output; the images are padded or cropped to it.
        degrees: The angle is uniform within plus and minus this.
        max_shift: The shift in pixels is uniform within plus and minus this; one number or (x, y).
        max_zoom: Each axis' zoom is uniform from 1 / max_zoom to max_zoom; one number or (x, y).
        flip: Probability of mirroring the columns.
        color_offset: Deviation of the offset added to each channel.
        color_gain: Deviation of each channel's gain about 1.
        color_ramp: Deviation of each channel's slope, per pixel; one number or (x, y).
        elastic_amplitude: Strength of the elastic field, which moves pixels by about 0.282 times this.
        elastic_radius: Smoothness of that field: the deviation of its Gaussian blur, in pixels.
        mean: Subtracted at the end: one number, or one a channel.
        std: Divides the result: one number, or one a channel.
        dtype: Of the result; float32 for uint8 images and otherwise theirs by default.
        seed: Gives the module a stream of its own, different on each rank. None uses torch's.
    """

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
    ) -> None:
        super().__init__()
        check_number("degrees", degrees, at_least=0)
        check_number("flip", flip, at_least=0, at_most=1)
        check_number("color_offset", color_offset, at_least=0)
        check_number("color_gain", color_gain, at_least=0)
        check_number("elastic_amplitude", elastic_amplitude, at_least=0)
        check_number("elastic_radius", elastic_radius, above=0, at_most=_LARGEST_RADIUS)
        check_dtype(dtype)
        self.size = None if size is None else canvas_size(size, ())
        self.degrees = degrees
        self.max_shift = _pair("max_shift", max_shift, at_least=0)
        self.max_zoom = _pair("max_zoom", max_zoom, at_least=1)
        self.flip = flip
        self.color_offset = color_offset
        self.color_gain = color_gain
        self.color_ramp = _pair("color_ramp", color_ramp, at_least=0)
        self.elastic_amplitude = elastic_amplitude
        self.elastic_radius = elastic_radius
        self.mean = None if mean is None else _numbers("mean", mean)
        self.std = None if std is None else _numbers("std", std, above=0)
        self.dtype = dtype
        self.seed = seed
        self._draws = 0

    def sample(self, images: Tensor, *, generator: torch.Generator | None = None) -> AugmentParams:
        """Draw for ``[N, C, H, W]`` images, without reading them. In eval mode the draws change nothing."""
        check_images(images)
        return unpack(*self._draw(images, canvas_size(self.size, images.shape[2:]), generator))

    def forward(self, images: Tensor, params: AugmentParams | None = None) -> Tensor:
        """Apply ``params``, or fresh draws, to ``[N, C, H, W]`` images; uint8 is read as value / 255."""
        if params is not None:
            return augment(images, params, size=self.size, mean=self.mean, std=self.std, dtype=self.dtype)
        check_images(images)
        size = self.size or (images.shape[2], images.shape[3])
        table, displacement = self._draw(images, size, None)
        return augment_packed(images, table, displacement, size, self.mean, self.std, self.dtype)

    def move_points(
        self, points: Annotations, params: AugmentParams, image_size: Sequence[int]
    ) -> Annotations:
        """Move points with their images. Those that leave the canvas are kept, outside it.

        Args:
            points: Continuous x, y, so that the first pixel's centre is (0.5, 0.5): ``[N, ..., 2]``, or a
                list of each image's. Further columns are carried along.
            params: The draws that the images got.
            image_size: Height and width of the images before augmentation.
        """
        return annotations.move_points(points, params, *self._sizes(image_size))

    def move_boxes(self, boxes: Annotations, params: AugmentParams, image_size: Sequence[int]) -> Annotations:
        """Move x1, y1, x2, y2 boxes as :meth:`move_points` moves points.

        Each result bounds the moved outline and is clipped to the canvas. No box is dropped: one that
        leaves the canvas comes back with no area.
        """
        return annotations.move_boxes(boxes, params, *self._sizes(image_size))

    def move_masks(self, masks: Annotations, params: AugmentParams) -> Annotations:
        """Move ``[N, ..., H, W]`` masks, or a list of each image's: nearest pixel, 0 outside, same dtype."""
        first = masks if isinstance(masks, Tensor) else next(iter(masks), None)
        shape = first.shape[-2:] if isinstance(first, Tensor) and first.dim() > 1 else (1, 1)
        return annotations.move_masks(masks, params, canvas_size(self.size, shape))

    def _sizes(self, image_size: Sequence[int]) -> tuple[tuple[int, int], tuple[int, int]]:
        before = canvas_size(image_size, ())
        return before, self.size or before

    def _draw(
        self, images: Tensor, size: tuple[int, int], generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor | None]:
        """Draw the packed table and the elastic field. Launches are the cost here, so there are few."""
        count, channels = images.shape[:2]
        device, dtype = images.device, working_dtype(images)
        if not self.training:
            (neutral,) = device_constants(((0, 0, 0, 1, 1, 0) + (0,) * 4 * channels,), dtype, device)
            return neutral.repeat(count, 1), None
        if generator is None and self.seed is not None:
            rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
            generator = seeded_generator(device, self.seed, rank, self._draws)
            self._draws += 1
        middle, spread = device_constants(self._ranges(channels), dtype, device)
        table = torch.empty(count, middle.shape[0], dtype=dtype, device=device)
        table.normal_(0, math.sqrt(0.5), generator=generator)
        table[:, :COLOR_START].erf_()  # which makes these columns uniform in (-1, 1)
        table = torch.addcmul(middle, spread, table)
        if not self.elastic_amplitude:
            return table, None
        return table, elastic_field(
            count, size, self.elastic_amplitude, self.elastic_radius, device, generator
        )

    def _ranges(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Give the middle and the spread of each column of the table."""
        zoom_x, zoom_y = self.max_zoom
        ramp_x, ramp_y = self.color_ramp
        root = math.sqrt(2)
        middle = (0, 0, 0, (zoom_x + 1 / zoom_x) / 2, (zoom_y + 1 / zoom_y) / 2, 2 * self.flip - 1)
        spread = (
            math.radians(self.degrees),
            *self.max_shift,
            (zoom_x - 1 / zoom_x) / 2,
            (zoom_y - 1 / zoom_y) / 2,
            float(0 < self.flip < 1),
        )
        color = (self.color_offset * root, self.color_gain * root, ramp_y * root, ramp_x * root)
        return middle + (0,) * 4 * channels, spread + color * channels


def _numbers(name: str, value: float | Sequence[float], **bounds: float) -> tuple[float, ...]:
    plain = value.tolist() if hasattr(value, "tolist") else value
    values: list = list(plain) if isinstance(plain, Sequence) and not isinstance(plain, str) else [plain]
    for number in values:
        check_number(name, number, **bounds)
    return tuple(float(number) for number in values)


def _pair(name: str, value: float | Sequence[float], *, at_least: float) -> tuple[float, float]:
    values = _numbers(name, value, at_least=at_least)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one number or an (x, y) pair, got {value!r}.")
    return values[0], values[-1]
