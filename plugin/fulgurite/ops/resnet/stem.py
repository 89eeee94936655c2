"""A face network's first convolution, fused with the two norms and the PReLU that follow it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import resnet as kernels
from ..backend import refuse_second_derivative
from .batch_norm import channels_last, finalize, join_and_normalize


def compute_dtype(images: Tensor) -> torch.dtype:
    """Give the dtype that a convolution of these images would have."""
    device = images.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else images.dtype


def stem(
    images: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, prelu: nn.PReLU, next_norm: nn.BatchNorm2d
) -> tuple[Tensor, Tensor]:
    """With ``x = prelu(norm(conv(images)))``, give ``next_norm(x)`` and ``x[:, :, ::2, ::2]``.

    ``conv`` is 3×3 from 3 channels to 64, with a padding of 1 and no bias. In float32, and where the images
    need a gradient, it stays torch's.
    """
    dtype = compute_dtype(images)
    if dtype == torch.float32 or images.requires_grad or images.shape[1] != conv.in_channels:
        return join_and_normalize(conv(images), norm, next_norm, prelu=prelu, strided=True)
    matrix = F.pad(conv.weight.permute(0, 2, 3, 1), (0, 1) * 3).flatten(1).contiguous()
    parameters = norm.weight, norm.bias, prelu.weight, next_norm.weight, next_norm.bias
    return _Stem.apply(
        kernels.stem.pad(images, dtype), images.shape[2:], (norm, next_norm), matrix, *parameters
    )


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, padded: Tensor, size: Any, norms: Any, matrix: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        stem_kernels, slopes = kernels.stem.StemKernels(padded, matrix, size), parameters[2]
        ctx.size, ctx.rows = size, len(padded) * size[0] * size[1]
        stats = finalize(norms[0], stem_kernels.moments(), ctx.rows)
        all_stats = stats, slopes, finalize(norms[1], stem_kernels.moments(stats, slopes), ctx.rows)
        like: dict[str, Any] = {"dtype": padded.dtype, "device": padded.device}
        output, subsampled = (
            torch.empty(len(padded), len(matrix), *sides, memory_format=torch.channels_last, **like)
            for sides in (size, [(side + 1) // 2 for side in size])
        )
        stem_kernels.write(all_stats, output, subsampled)
        ctx.save_for_backward(padded, matrix, *all_stats)
        return output, subsampled

    @staticmethod
    def backward(ctx: Any, *grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        padded, matrix, *all_stats = ctx.saved_tensors
        stem_kernels = kernels.stem.StemKernels(padded, matrix, ctx.size)
        finalize_grads = kernels.batch_norm_backward.finalize
        given = tuple(all_stats), tuple(map(channels_last, grad_output))
        outer = finalize_grads(stem_kernels.reduce(*given), all_stats[2], ctx.rows)
        inner = finalize_grads(stem_kernels.reduce(*given, outer.corrections), all_stats[0], ctx.rows)
        matrix_grad = stem_kernels.reduce(*given, outer.corrections, inner.corrections).sum(0)
        return None, None, None, matrix_grad, *inner.gradients.unbind(), *outer.gradients.unbind()
