"""The 3×3 convolutions between the fused norms: in torch's kernels, in ours, or in ours with 8-bit operands.

A convolution runs inside the op of the norm before it, whose output is its operand. An object here stands for
one call. It links that op with the next one, to carry what autograd cannot: the moments of the result
forwards, and a gradient in 8 bits backwards.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import resnet as kernels
from ...kernels.tiling import LARGE_SHARED_BYTES, is_hopper
from ..backend import use_triton

Saved = Sequence[Any]  # tensors, for save_for_backward
# For a layer's output, that layer's sums if they were found on the way, and for the weight.
Gradients = tuple[Tensor, Any, Tensor | None]

_TILE_IMAGES = 256


def why_not_fp8(device: torch.device, dtype: torch.dtype) -> str | None:
    """Say what keeps maps of ``dtype`` on ``device`` from taking :class:`Fp8Conv`, if anything does."""
    if device.type == "cuda" and not _has_fp8(device):
        return f"it takes an H100 or a newer data-centre GPU, not this {torch.cuda.get_device_name(device)}"
    if not use_triton(torch.empty(0, dtype=torch.float32, device=device)):
        return f"it takes the Triton kernels on an H100 or newer, and they do not run on {device} here"
    if dtype.itemsize != 2:
        return f"the other layers must run in bfloat16 or float16, as under autocast, and not in {dtype}"
    return None


@functools.cache
def _has_fp8(device: torch.device) -> bool:
    """8-bit tensor cores are not enough: the kernels need the copy engine, and room for their tiles."""
    gpu = torch.cuda.get_device_properties(device)
    return (
        not torch.version.hip
        and gpu.major >= 9
        and gpu.shared_memory_per_multiprocessor >= LARGE_SHARED_BYTES
    )


def fastest_exact(features: Tensor) -> type["Conv"]:
    """Choose for maps like this one. Ours gains on cuDNN only in 16 bits, on Hopper, with full tiles."""
    is_suited = (
        features.itemsize == 2 and len(features) % _TILE_IMAGES == 0 and is_hopper(features.get_device())
    )
    return FusedConv if is_suited else Conv


class Conv:
    """One call of ``module``, which is 3×3 with a padding of 1 and no bias, in torch's kernels.

    Attributes:
        needs_peak: Whether the sums for :meth:`pass_back` must include the gradient's peak.
    """

    needs_peak = False

    def __init__(self, module: nn.Conv2d) -> None:
        self.weight, self.stride = module.weight, module.stride[0]
        self._moments: Tensor | None = None

    def forward(self, layer: Any, norm: nn.BatchNorm2d, *, reverse: bool) -> tuple[Tensor, Saved]:
        """Convolve the output of ``layer``, whose module is ``norm``. Also give what the backward needs."""
        operand = kernels.batch_norm.apply(*layer, reverse=reverse)
        weight = self.weight.to(operand.dtype)
        return F.conv2d(operand, weight, None, self.stride, 1), (operand, weight)

    def take_moments(self) -> Tensor | None:
        """Hand over the partial moments of the result, if the forward pass summed them."""
        moments, self._moments = self._moments, None
        return moments

    def pass_back(self, gradient: Tensor, layer: Any, sums: Any, *, reverse: bool) -> Tensor | None:
        """Finish the backward pass of the ``layer`` that read the result, and give what autograd carries."""
        return kernels.batch_norm_backward.input_grad(gradient, layer, sums, reverse=reverse)

    def receive(self, gradient: Tensor | None) -> Any:
        """Give the gradient for the result, from what autograd carried."""
        return gradient

    def backward(self, gradient: Any, saved: Saved, layer: Any, *, peak: bool, learns: bool) -> Gradients:
        """Go back to the output of ``layer``. Its sums are to include the ``peak``; the weight ``learns``."""
        source_grad, weight_grad = self._torch_backward(gradient, saved, True, learns)
        return source_grad.contiguous(memory_format=torch.channels_last), None, weight_grad

    def _torch_backward(self, gradient: Tensor, saved: Saved, *wanted: bool) -> Any:
        geometry = [self.stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward.default(
            gradient, *saved[:2], None, *geometry, [*wanted, False]
        )[:2]


class FusedConv(Conv):
    """The same numbers from our kernel, which also sums for the norms on both sides."""

    def forward(self, layer: Any, norm: nn.BatchNorm2d, *, reverse: bool) -> tuple[Tensor, Saved]:
        matrix, transposed_matrix = kernels.conv_weights.matrices(self.weight, layer.source.dtype)
        operand = kernels.batch_norm.apply(*layer, reverse=reverse)
        output, self._moments = kernels.conv.forward((operand, None), matrix, self.stride, operand.dtype)
        return output, (operand, matrix[0].permute(0, 3, 1, 2), *transposed_matrix)

    def backward(self, gradient: Any, saved: Saved, layer: Any, *, peak: bool, learns: bool) -> Gradients:
        weight_grad = self._weight_grad(gradient, saved) if learns else None
        operands = self._with_scale(gradient), (saved[2], saved[3])
        result, partial = kernels.conv.input_grad(*operands, self.stride, layer, peak=peak)
        rows = result.numel() // result.shape[1]
        sums = kernels.batch_norm_backward.finalize(partial, layer.stats, rows, peak=peak)
        return result, sums, weight_grad

    def _weight_grad(self, gradient: Any, saved: Saved) -> Tensor:
        return self._torch_backward(gradient, saved, False, True)[1]

    def _with_scale(self, gradient: Any) -> tuple[Tensor, Tensor | None]:
        return gradient, None


class Fp8Conv(FusedConv):
    """All three products take 8-bit operands. Results are 16-bit, and the weights' gradient float32."""

    needs_peak = True
    _gradient: Any = None

    def forward(self, layer: Any, norm: nn.BatchNorm2d, *, reverse: bool) -> tuple[Tensor, Saved]:
        matrix, transposed_matrix = kernels.conv_weights.matrices(self.weight, kernels.fp8.DTYPE)
        values, transposed, scale = kernels.fp8.apply(layer, norm.weight, norm.bias, reverse=reverse)
        output, self._moments = kernels.conv.forward((values, scale), matrix, self.stride, layer.source.dtype)
        return output, (transposed, scale, *transposed_matrix)

    def pass_back(self, gradient: Tensor, layer: Any, sums: Any, *, reverse: bool) -> None:
        self._gradient = kernels.fp8.input_grad(gradient, layer, sums, reverse=reverse)

    def receive(self, gradient: Tensor | None) -> Any:
        received, self._gradient = self._gradient, None
        return received

    def _weight_grad(self, gradient: Any, saved: Saved) -> Tensor:
        operands = (saved[0], saved[1]), (gradient.transposed, gradient.scale)
        return kernels.conv_weight_grad.weight_grad(*operands, self.stride)

    def _with_scale(self, gradient: Any) -> tuple[Tensor, Tensor | None]:
        return gradient.values, gradient.scale
