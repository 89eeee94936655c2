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
    return _Activation.apply(channels_last(source), norm.weight, norm.bias, prelu.weight, norm)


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
    return _Junction.apply(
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


def settle(norm: Any, sums: Tensor, rows: int) -> Tensor:
    """Turn the partial moments of ``rows`` values a channel into a table, and the running statistics."""
    state = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked
    return kernels.batch_norm.settle(sums, rows, state, float(norm.momentum), float(norm.eps))


def _table(norm: Any, source: Tensor, sums: Tensor | None = None) -> Tensor:
    sums = kernels.batch_norm.moments(source) if sums is None else sums
    return settle(norm, sums, source.numel() // source.shape[1])


def _backward(gradient: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    """Give the gradients for one layer's input and parameters."""
    backward = kernels.batch_norm_backward
    layer = backward.Layer(*saved)
    sums = backward.sum_up(gradient, layer)
    return backward.send_back(gradient, layer, sums, downwards=False), *sums.gradients.unbind()


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Tensor, bias: Tensor, slopes: Tensor, norm: Any) -> Tensor:
        table = _table(norm, source)
        ctx.save_for_backward(source, table, slopes)
        return kernels.batch_norm.apply(source, table, slopes, downwards=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return *_backward(channels_last(gradient), *ctx.saved_tensors), None


class _Junction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, branch: Tensor, skip: Tensor | None, norms: Any, strided: bool, *parameters: Any
    ) -> tuple[Tensor, Tensor]:
        (norm, skip_norm, next_norm), slopes = norms, parameters[2]
        table = _table(norm, branch)
        skip_table = None if skip_norm is None or skip is None else _table(skip_norm, skip)
        joined = torch.empty_like(branch)
        corners = (
            torch.empty_like(branch[:, :, ::2, ::2], memory_format=torch.channels_last) if strided else None
        )
        sums = kernels.batch_norm.join((branch, table, slopes), (skip, skip_table), joined, corners)
        next_table = _table(next_norm, joined, sums)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            joined, next_table, branch, table, slopes, None if skip_table is None else skip, skip_table
        )
        normal = kernels.batch_norm.apply(joined, next_table, None, downwards=True)
        return normal, joined if corners is None else corners

    @staticmethod
    def backward(ctx: Any, for_normal: Tensor | None, for_skip: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        backward = kernels.batch_norm_backward
        joined, next_table, branch, table, slopes, skip, skip_table = ctx.saved_tensors
        outer, inner = backward.Layer(joined, next_table), backward.Layer(branch, table, slopes)
        gradient = torch.zeros_like(joined) if for_normal is None else channels_last(for_normal)
        extra = None if for_skip is None else channels_last(for_skip)

        outer_sums = backward.sum_up(gradient, outer)
        gradient, sums = backward.send_back_and_sum_up(gradient, outer, outer_sums, extra, inner)
        for_branch = backward.send_back(gradient, inner, sums, downwards=True)
        for_input, *for_skip_norm = (
            (gradient, None, None) if skip is None else _backward(gradient, skip, skip_table)
        )
        return (  # for the four inputs, norm and PReLU, skip_norm, and next_norm
            *(for_branch, for_input if ctx.needs_input_grad[1] else None, None, None),
            *(*sums.gradients.unbind(), None)[:3],
            *for_skip_norm,
            *outer_sums.gradients.unbind(),
        )
