"""``nn.BatchNorm2d`` in training, fused with the PReLU, the addition and the norm around it.

The modules stay torch's own, with their parameters and running statistics. The plain path is to call them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import resnet as kernels
from ...kernels.tiling import NORM_CHANNELS
from ..backend import refuse_second_derivative


def is_fusable(norm: nn.Module) -> bool:
    """Whether this is a plain ``nn.BatchNorm2d`` that is gathering statistics, of a width that fits."""
    return (
        type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.num_features % NORM_CHANNELS == 0
    )


def normalize_and_activate(source: Tensor, norm: nn.BatchNorm2d, prelu: nn.PReLU) -> Tensor:
    """Give ``prelu(norm(source))`` for ``[B, C, H, W]`` and a slope a channel, channels-last."""
    return _NormPReLU.apply(channels_last(source), norm.weight, norm.bias, prelu.weight, norm)


def join_and_normalize(
    branch: Tensor,
    norm: nn.BatchNorm2d,
    next_norm: nn.BatchNorm2d,
    *,
    prelu: nn.PReLU | None = None,
    skip: Tensor | None = None,
    skip_norm: nn.BatchNorm2d | None = None,
    strided: bool = False,
) -> tuple[Tensor, Tensor]:
    """End one residual block and start the next: ``x = prelu(norm(branch)) + skip_norm(skip)``.

    What is None is left out. All maps are ``[B, C, H, W]``, of one dtype.

    Returns:
        ``next_norm(x)``, and ``x`` for the next skip path; if that is ``strided``, ``x[:, :, ::2, ::2]``.
    """
    return _NormAddNorm.apply(
        channels_last(branch),
        None if skip is None else channels_last(skip),
        (norm, skip_norm, next_norm),
        strided,
        *(norm.weight, norm.bias, None if prelu is None else prelu.weight),
        *((None, None) if skip_norm is None else (skip_norm.weight, skip_norm.bias)),
        *(next_norm.weight, next_norm.bias),
    )


def channels_last(source: Tensor) -> Tensor:
    return source.contiguous(memory_format=torch.channels_last)


def finalize(norm: Any, sums: Tensor, rows: int) -> Tensor:
    """Turn the partial moments of ``rows`` values a channel into ``stats``; update the running ones."""
    state = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked
    return kernels.batch_norm.finalize(sums, rows, state, float(norm.momentum), float(norm.eps))


def _batch_stats(norm: Any, source: Tensor, sums: Tensor | None = None) -> Tensor:
    sums = kernels.batch_norm.moments(source) if sums is None else sums
    return finalize(norm, sums, source.numel() // source.shape[1])


def _backward(gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    """Give the gradients for one layer's input and parameters."""
    backward = kernels.batch_norm_backward
    layer = backward.Layer(*saved)
    sums = backward.reduce(gradient, layer)
    return backward.input_grad(gradient, layer, sums, reverse=False), *sums.gradients.unbind()


class _NormPReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Tensor, bias: Tensor, slopes: Tensor, norm: Any) -> Tensor:
        stats = _batch_stats(norm, source)
        ctx.save_for_backward(source, stats, slopes)
        return kernels.batch_norm.apply(source, stats, slopes, reverse=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return *_backward(channels_last(gradient), *ctx.saved_tensors), None


class _NormAddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, branch: Tensor, skip: Tensor | None, norms: Any, strided: bool, *parameters: Any
    ) -> tuple[Tensor, Tensor]:
        (norm, skip_norm, next_norm), slopes = norms, parameters[2]
        stats = _batch_stats(norm, branch)
        skip_stats = None if skip_norm is None or skip is None else _batch_stats(skip_norm, skip)
        summed = torch.empty_like(branch)
        subsampled = (
            torch.empty_like(branch[:, :, ::2, ::2], memory_format=torch.channels_last) if strided else None
        )
        sums = kernels.batch_norm.add_residual(
            (branch, stats, slopes), (skip, skip_stats), summed, subsampled
        )
        next_stats = _batch_stats(next_norm, summed, sums)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            summed, next_stats, branch, stats, slopes, None if skip_stats is None else skip, skip_stats
        )
        normalized = kernels.batch_norm.apply(summed, next_stats, None, reverse=True)
        return normalized, summed if subsampled is None else subsampled

    @staticmethod
    def backward(
        ctx: Any, normalized_grad: Tensor | None, skip_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        backward = kernels.batch_norm_backward
        summed, next_stats, branch, stats, slopes, skip, skip_stats = ctx.saved_tensors
        outer, inner = backward.Layer(summed, next_stats), backward.Layer(branch, stats, slopes)
        gradient = torch.zeros_like(summed) if normalized_grad is None else channels_last(normalized_grad)
        extra = None if skip_grad is None else channels_last(skip_grad)

        outer_sums = backward.reduce(gradient, outer)
        gradient, sums = backward.input_grad_and_reduce(gradient, outer, outer_sums, extra, inner)
        branch_grad = backward.input_grad(gradient, inner, sums, reverse=True)
        skip_input_grad, *skip_norm_grads = (
            (gradient, None, None) if skip is None else _backward(gradient, skip, skip_stats)
        )
        return (  # for the four inputs, norm and PReLU, skip_norm, and next_norm
            *(branch_grad, skip_input_grad if ctx.needs_input_grad[1] else None, None, None),
            *(*sums.gradients.unbind(), None)[:3],
            *skip_norm_grads,
            *outer_sums.gradients.unbind(),
        )
