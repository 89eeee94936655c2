"""Draw an augmentation for each image, on the images' device, and apply it."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .ops.augment import annotations
from .ops.augment.annotations import Annotations
from .ops.augment.canvas import canvas_size
from .ops.augment.constants import device_constant
from .ops.augment.elastic import elastic_field
from .ops.augment.images import augment, augment_packed, check_images, check_output_settings
from .ops.augment.random_boxes import random_boxes
from .ops.augment_params import AugmentParams, PackedParams
from .ops.backend import working_dtype
from .ops.checks import check_flag, check_number, checked_numbers, checked_pair, checked_range
from .seeding import seeded_generator

Pair = tuple[float, float]

_MAX_RADIUS = 10_000


class Augment(nn.Module):
    """Random image augmentation on the GPU: colour, affine, elastic, flip, crop and erase, drawn per image.

    Every distortion is off until asked for. In eval mode the images are only centred on the canvas,
    or resized to it, and normalised. The module has no parameters or buffers, so it adds nothing to
    a checkpoint and ``.half()`` leaves it exact.

    Args:
        size: Height and width of the output; the images are padded or cropped to it.
        degrees: The angle is uniform within plus and minus this.
        max_shift: The shift in pixels is uniform within plus and minus this; one number or (x, y).
        max_zoom: Each axis' zoom is uniform from 1 / max_zoom to max_zoom; one number or (x, y).
        flip: Probability of a horizontal flip.
        color_offset: Standard deviation of the offset added to each channel.
        color_gain: Standard deviation of each channel's gain about 1.
        color_ramp: Standard deviation of each channel's slope, per pixel; one number or (x, y).
        elastic_amplitude: Strength of the elastic field, which moves pixels by about 0.282 times this.
        elastic_radius: Smoothness of that field: the sigma of its Gaussian blur, in pixels.
        mean: Subtracted at the end: one number, or one per channel.
        std: Divides the result: one number, or one per channel.
        dtype: Of the result; float32 for uint8 images and otherwise theirs by default.
        seed: Gives the module a stream of its own, different on each rank. None uses torch's.
        resize: Stretch the whole image over ``size``, instead of padding or cropping it.
        crop_area: Least and most share of the image in a random resized crop. Implies ``resize``.
        crop_aspect: Least and most width over height of that crop.
        padding: What lies beyond the image: ``"zeros"``, ``"edge"`` or ``"reflect"``.
        erase: Probability of setting a random box of the output to 0, which is the ``mean`` colour.
        erase_area: Least and most share of the output in that box.
        erase_aspect: Least and most width over height of that box.
        probability: That an image is distorted at all; the others are treated as in eval mode.

    Example:
        ```python
        augment = Augment(degrees=10, flip=0.5, mean=0.5, std=0.5)
        images = augment(torch.randint(256, (8, 3, 112, 112), dtype=torch.uint8))
        ```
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
        resize: bool = False,
        crop_area: Sequence[float] | None = None,
        crop_aspect: Sequence[float] = (3 / 4, 4 / 3),
        padding: str = "zeros",
        erase: float = 0,
        erase_area: Sequence[float] = (0.02, 0.33),
        erase_aspect: Sequence[float] = (0.3, 3.3),
        probability: float = 1,
    ) -> None:
        super().__init__()
        check_number("degrees", degrees, at_least=0)
        for name, chance in (("flip", flip), ("erase", erase), ("probability", probability)):
            check_number(name, chance, at_least=0, at_most=1)
        check_number("color_offset", color_offset, at_least=0)
        check_number("color_gain", color_gain, at_least=0)
        check_number("elastic_amplitude", elastic_amplitude, at_least=0)
        check_number("elastic_radius", elastic_radius, above=0, at_most=_MAX_RADIUS)
        check_output_settings(dtype, padding)
        check_flag("resize", resize)
        if seed is not None:
            check_number("seed", seed)
        self.size = None if size is None else canvas_size(size, ())
        self.degrees = degrees
        self.max_shift = checked_pair("max_shift", max_shift, at_least=0)
        self.max_zoom = checked_pair("max_zoom", max_zoom, at_least=1)
        self.flip = flip
        self.color_offset = color_offset
        self.color_gain = color_gain
        self.color_ramp = checked_pair("color_ramp", color_ramp, at_least=0)
        self.elastic_amplitude = elastic_amplitude
        self.elastic_radius = elastic_radius
        self.mean = None if mean is None else checked_numbers("mean", mean)
        self.std = None if std is None else checked_numbers("std", std, above=0)
        self.dtype = dtype
        self.seed = seed
        self.resize = resize or crop_area is not None
        self.crop_area = None if crop_area is None else checked_range("crop_area", crop_area, at_most=1)
        self.crop_aspect = checked_range("crop_aspect", crop_aspect)
        self.padding = padding
        self.erase = erase
        self.erase_area = checked_range("erase_area", erase_area, at_most=1)
        self.erase_aspect = checked_range("erase_aspect", erase_aspect)
        self.probability = probability
        self._draws = 0  # batches drawn so far from the stream of its own seed

    def sample(self, images: Tensor, *, generator: torch.Generator | None = None) -> AugmentParams:
        """Draw for ``[N, C, H, W]`` images, without reading them. In eval mode the draws change nothing."""
        check_images(images)
        return self._draw(images, canvas_size(self.size, images.shape[2:]), generator).unpack()

    def forward(self, images: Tensor, params: AugmentParams | None = None) -> Tensor:
        """Apply ``params``, or fresh draws, to ``[N, C, H, W]`` images; uint8 is read as value / 255."""
        if params is not None:
            return augment(
                images,
                params,
                size=self.size,
                mean=self.mean,
                std=self.std,
                dtype=self.dtype,
                padding=self.padding,
            )
        check_images(images)
        size = self.size or (images.shape[2], images.shape[3])
        draws = self._draw(images, size, None)
        return augment_packed(images, draws, size, self.mean, self.std, self.dtype, self.padding)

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
        return annotations.move_boxes(boxes, params, *self._sizes(image_size), self.padding)

    def move_masks(self, masks: Annotations, params: AugmentParams) -> Annotations:
        """Move ``[N, ..., H, W]`` masks, or a list of each image's: nearest pixel, same dtype and padding."""
        first = masks if isinstance(masks, Tensor) else next(iter(masks), None)
        shape = first.shape[-2:] if isinstance(first, Tensor) and first.dim() > 1 else (1, 1)
        return annotations.move_masks(masks, params, canvas_size(self.size, shape), self.padding)

    def _sizes(self, image_size: Sequence[int]) -> tuple[tuple[int, int], tuple[int, int]]:
        before = canvas_size(image_size, ())
        return before, self.size or before

    def _draw(self, images: Tensor, size: tuple[int, int], generator: torch.Generator | None) -> PackedParams:
        """Draw everything. Launches are the cost here, so the common distortions take only one."""
        if not self.training:
            return self._neutral(images)
        count, channels, height, width = images.shape
        device, dtype = images.device, working_dtype(images)
        if generator is None and self.seed is not None:
            rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
            generator = seeded_generator(device, self.seed, rank, self._draws)
            self._draws += 1

        def uniform(*rows: int) -> Tensor:
            return torch.rand(*rows, count, dtype=dtype, device=device, generator=generator)

        geometry = self.degrees, self.max_shift, self.max_zoom, self.flip
        color = self.color_offset, self.color_gain, self.color_ramp
        ranges = device_constant(_ranges, dtype, images, *geometry, *color, channels)
        noise = torch.randn((count, ranges.shape[0]), dtype=dtype, device=device, generator=generator)
        field = window = erase = None
        if self.elastic_amplitude:
            field = elastic_field(count, size, self.elastic_amplitude, self.elastic_radius, device, generator)
        if self.crop_area:
            window = random_boxes(uniform(4), (height, width), self.crop_area, self.crop_aspect)
        elif self.resize:
            window = self._neutral(images).window
        if self.erase:
            erase = random_boxes(uniform(4), size, self.erase_area, self.erase_aspect)
            erase = erase * (uniform() < self.erase)[:, None]
        draws = PackedParams(noise, field, window, erase, ranges)
        if self.probability < 1:
            return draws.where(uniform() < self.probability, self._neutral(images))
        return draws

    def _neutral(self, images: Tensor) -> PackedParams:
        count, channels, height, width = images.shape
        row = device_constant(_neutral_row, working_dtype(images), images, channels, height, width)
        window = row[:, -4:].repeat(count, 1) if self.resize else None
        return PackedParams(row[:, :-4].repeat(count, 1), window=window)


def _neutral_row(channels: int, height: int, width: int) -> list[tuple[float, ...]]:
    """Give the row of the table that changes nothing, followed by the window of the whole image."""
    return [(0, 0, 0, 1, 1, 0, *(0, 0, 0, 0) * channels, 0, 0, width, height)]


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
