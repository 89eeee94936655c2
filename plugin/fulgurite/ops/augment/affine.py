"""Draw and apply in one launch, for batches that repeat a layout whose checks have passed."""

import torch
from torch import Tensor

from ...kernels import augment as kernels
from .images import Output
from .normalize import gain_and_bias


class RepeatedAffine:
    """Repeats a fused call whose only draws were the table, with all that the host had to work out kept.

    Args:
        images: That call's. Later ones must have their shape, strides, alignment, dtype and device.
        result: What it gave.
        ranges: Of its :class:`PackedParams`.
        output: Its settings.
    """

    def __init__(self, images: Tensor, result: Tensor, ranges: Tensor, output: Output) -> None:
        normalization = gain_and_bias(output.mean, output.std, images, ranges.dtype)
        self._warp = kernels.warp_launch.AffineWarp(images, result, ranges, normalization, output.padding)
        self._like, self._layout = result.new_empty(0), (tuple(result.shape), result.stride())
        self._ranges, self._noise_shape = ranges, (len(images), len(ranges))
        self._default_generator = None  # unless the kernel can draw the noise itself
        if len(images) * len(ranges) <= kernels.philox.most_normals(images.device):
            self._default_generator = torch.cuda.default_generators[images.get_device()]

    def __call__(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        result = self._like.new_empty_strided(*self._layout)
        if self._default_generator is None:
            noise = self._ranges.new_empty(self._noise_shape).normal_(generator=generator)
            self._warp.run(images, result, noise)
        else:
            state = kernels.philox.take_state(self._default_generator if generator is None else generator)
            self._warp.run(images, result, None, state)
        return result
