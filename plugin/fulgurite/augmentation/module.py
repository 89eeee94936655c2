"""Draw an augmentation for each image, on the images' device, and apply it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ops.augment import annotations, mixing
from ..ops.augment.affine import RepeatedAffine
from ..ops.augment.annotations import Annotations
from ..ops.augment.canvas import canvas_size
from ..ops.augment.image_list import Shapes, stacked_shapes
from ..ops.augment.images import Output, augment_each
from ..ops.augment_params import AugmentParams, PackedParams
from ..ops.backend import chosen_backend, is_recorded, use_triton
from ..seeding import seeded_generator
from .batch import Batch, Images
from .draws import Draws, fit_of
from .settings import Settings

_MAX_REPEATS = 16  # layouts of a batch that a module remembers


class Augment(Settings):
    """Random image augmentation on the GPU, drawn per image, from tensors of any sizes or from encoded files.

    Every distortion is off until asked for. In eval mode the images are only centred on the canvas,
    or resized to it, and normalised. The module has no parameters or buffers, so it adds nothing to
    a checkpoint and ``.half()`` leaves it exact.

    Args:
        size: Height and width of the output. Stacked images are padded or cropped to it.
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
        resize: The same as ``fit="stretch"``.
        fit: How a whole image is resized to ``size``: ``"crop"`` its ends, ``"pad"`` it or ``"stretch"`` it.
            By default a list's images are cropped, and stacked ones stretched if there is a ``crop_area``.
        crop_fraction: The share of the resized image's shorter side that ``fit="crop"`` keeps.
        antialias: Average over all the pixels that resizing shrinks into one.
        crop_area: Least and most share of the image in a random resized crop.
        crop_aspect: Least and most width over height of that crop.
        padding: What lies beyond the image: ``"zeros"``, ``"edge"`` or ``"reflect"``.
        vertical_flip: Probability of turning the image over.
        shear: The shear in degrees is uniform within plus and minus this; one number or (x, y).
        perspective: Each corner moves inwards by up to this share of half the width and height.
        perspective_probability: That it does.
        crop_pad: Probability of blacking out all but a random box.
        crop_pad_area: Least and most share of the output in that box.
        low_resolution: Probability of shrinking the image and enlarging it again.
        low_resolution_scale: Least and most share of its sides that it shrinks to.
        policy: ``"trivial"`` for TrivialAugmentWide, or ``"rand"`` for RandAugment.
        policy_ops: RandAugment's operations for each image.
        policy_magnitude: Their strength, from 0 to 30.
        brightness, contrast, saturation: Each factor is uniform within 1 plus and minus this.
        hue: The shift in turns is uniform within plus and minus this, at most 0.5.
        jitter_probability: That those four apply, in a random order.
        grayscale: Probability of removing the colour.
        blur: Probability of a Gaussian blur.
        blur_sigma: Its least and most sigma, in pixels.
        solarize: Probability of inverting the pixels from ``solarize_threshold`` up.
        solarize_threshold: From 0 to 1.
        erase: Probability of setting a random box of the output to 0, which is the ``mean`` colour.
        erase_area: Least and most share of the output in that box.
        erase_aspect: Least and most width over height of that box.
        mixup, cutmix: The alpha of the Beta distribution of each. With both, an image gets one of them.
        mix_probability: That an image is mixed.
        probability: That an image is distorted at all; the others are treated as in eval mode.
        views: Above 1, a call gives a list of so many batches, drawn separately from one decoding.

    Example:
        ```python
        augment = Augment(degrees=10, flip=0.5, mean=0.5, std=0.5)
        images = augment(torch.randint(256, (8, 3, 112, 112), dtype=torch.uint8))
        ```
    """

    _repeats: dict[tuple[Any, ...], RepeatedAffine]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name not in ("training", "_draws"):  # which change with every batch, and are read at every call
            vars(self)["_repeats"] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_repeats": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A saved module gets the defaults of the settings that it lacks, and keeps its resize."""
        super().__setstate__(vars(Augment(antialias=False)) | state)

    @property
    def mixes(self) -> bool:
        """Whether mixup or CutMix is on, so that labels have to be mixed too."""
        return bool(self.mixup or self.cutmix)

    def sample(self, images: Images, *, generator: torch.Generator | None = None) -> AugmentParams:
        """Draw one view of the images, from their shapes alone. In eval mode the draws change nothing."""
        batch = Batch.of(images)
        return self._draw(batch.shapes, batch.output_size(self.size), generator).unpack()

    def forward(
        self,
        images: Images,
        params: AugmentParams | Sequence[AugmentParams] | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Apply ``params``, or fresh draws.

        Args:
            images: ``[N, C, H, W]``; a list of ``[C, H, W]`` of any sizes; a list of encoded files, as bytes
                or 1-D uint8 tensors; or :class:`fulgurite.data.EncodedImages`. uint8 is read as value / 255.
            params: What :meth:`sample` gave, or a list of those for several views.
            generator: The source of fresh draws, as for :meth:`sample`.

        Returns:
            ``[N, C, *size]``, or a list for a list without ``size``. Several views give a list of that.
        """
        if params is None and self.views == 1 and isinstance(images, Tensor):
            return self._stacked(images, generator)
        batch = Batch.of(images)
        if self.size is None and params is None and not isinstance(images, Tensor):
            return self._each_at_its_size(batch, generator)
        size = batch.output_size(self.size)
        if params is None:
            views = [self._draw(batch.shapes, size, generator) for _ in range(self.views)]
        else:
            views = [batch.pack(one, size) for one in (params if isinstance(params, Sequence) else [params])]
        results = batch.augment(views, self._output(batch.shapes, size))
        return results if isinstance(params, Sequence) or len(results) > 1 else results[0]

    def move_points(
        self,
        points: Annotations,
        params: AugmentParams,
        image_size: Sequence[int] | None = None,
        *,
        flip_pairs: Sequence[Sequence[int]] | None = None,
    ) -> Annotations:
        """Move points with their images. Those that leave the canvas are kept, outside it.

        Args:
            points: Continuous x, y, so that the first pixel's centre is (0.5, 0.5): ``[N, ..., K, 2]``, or a
                list of each image's. Further columns are carried along.
            params: The draws that the images got.
            image_size: Height and width of stacked images before augmentation. A list of images needs none.
            flip_pairs: The left and right ones among the K, which change places in a mirrored image.
        """
        return annotations.move_points(points, params, *self._sizes(image_size, params), flip_pairs or ())

    def move_boxes(
        self, boxes: Annotations, params: AugmentParams, image_size: Sequence[int] | None = None
    ) -> Annotations:
        """Move x1, y1, x2, y2 boxes as :meth:`move_points` moves points.

        Each result bounds the moved outline and is clipped to the canvas. No box is dropped: one that
        leaves the canvas comes back with no area.
        """
        return annotations.move_boxes(boxes, params, *self._sizes(image_size, params), self.padding)

    def move_masks(self, masks: Annotations, params: AugmentParams) -> Annotations:
        """Move ``[N, ..., H, W]`` masks, or a list of each image's: nearest pixel, same dtype and padding."""
        first = masks if isinstance(masks, Tensor) else next(iter(masks), None)
        shape = first.shape[-2:] if isinstance(first, Tensor) and first.dim() > 1 else (1, 1)
        return annotations.move_masks(masks, params, canvas_size(self.size, shape), self.padding)

    def mix_labels(self, labels: Tensor, params: AugmentParams, num_classes: int | None = None) -> Tensor:
        """Mix labels as their images were. If none were, as in eval mode, the labels stay as they are.

        Args:
            labels: Class indices ``[N]``, which become rows of probabilities; or ``[N, ...]`` to blend.
            params: The draws that the images got.
            num_classes: Needed for class indices.
        """
        return labels if params.mix is None else mixing.soft_labels(labels, params.mix, num_classes)

    def pair_labels(self, labels: Tensor, params: AugmentParams) -> Tensor | mixing.MixedLabels:
        """Do as :meth:`mix_labels`, but give each image's two labels, for losses that take class indices."""
        return labels if params.mix is None else mixing.pair_labels(labels, params.mix)

    def _stacked(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draw and apply. The host limits small batches, so a plain warp is checked and planned only once."""
        is_eager = self.training and type(images) is Tensor and not is_recorded(images)
        if is_eager and self._repeats and (repeat := self._repeats.get(_layout(images))):
            return repeat(images, self._own_generator(images) if generator is None else generator)
        shapes = stacked_shapes(images)
        size = self.size or (images.shape[2], images.shape[3])
        draws, output = self._draw(shapes, size, generator), self._output(shapes, size)
        result = mixing.mix_images(augment_each(images, draws, output), draws)
        if is_eager and draws.ranges is not None and not draws.fields and self._can_repeat(images):
            if len(self._repeats) >= _MAX_REPEATS:
                self._repeats.clear()
            self._repeats[_layout(images)] = RepeatedAffine(images, result, draws.ranges, output)
        return result

    def _can_repeat(self, images: Tensor) -> bool:
        """A list or a tensor that was assigned to a setting may be changed in place, unseen."""
        is_fixed = all(isinstance(x, tuple | float | int | None) for x in (self.size, self.mean, self.std))
        return is_fixed and len(images) > 0 and use_triton(images)

    def _sizes(
        self, image_size: Sequence[int] | None, params: AugmentParams
    ) -> tuple[tuple[int, int], tuple[int, int]]:
        if image_size is None and (self.size is None or params.window is None):
            raise ValueError(
                "Annotations of stacked images need image_size, the height and width before augmenting."
            )
        before = canvas_size(self.size if image_size is None else image_size, ())
        return before, self.size or before

    def _output(self, shapes: Shapes, size: tuple[int, int]) -> Output:
        to_levels = fit_of(self, shapes) == "crop" and not (self.training and self.crop_area)
        return Output(size, self.mean, self.std, self.dtype, self.padding, self.antialias, to_levels)

    def _draw(self, shapes: Shapes, size: tuple[int, int], generator: torch.Generator | None) -> PackedParams:
        if not self.training:
            return Draws(self, shapes, size, None).neutral()
        if generator is None:
            generator = self._own_generator(shapes.like)
        return Draws(self, shapes, size, generator).random()

    def _own_generator(self, like: Tensor) -> torch.Generator | None:
        """Give the next batch's, if the module has a seed."""
        if self.seed is None:
            return None
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        generator = seeded_generator(like.device, self.seed, rank, self._draws)
        self._draws += 1
        return generator

    def _each_at_its_size(self, batch: Batch, generator: torch.Generator | None) -> list[Any]:
        draw = self if generator is None else partial(self, generator=generator)  # a subclass may take none
        results = [draw(image) for image in batch.singles(self.mixes)]
        if self.views == 1:
            return [result[0] for result in results]
        return [[result[view][0] for result in results] for view in range(self.views)]


def _layout(images: Tensor) -> tuple[Any, ...]:
    """All that a plan depends on. It needs an address, which the tensors of ``torch.func`` lack."""
    alignment = images.data_ptr() % 16
    return images.shape, images.stride(), alignment, images.dtype, images.device, chosen_backend()
