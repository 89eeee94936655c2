"""``nn.BatchNorm2d`` in training, fused with the PReLU, the addition and the norm around it.

The modules stay torch's own, with their parameters and running statistics. The plain path is to call them.

Each op takes the convolution ``before`` it, if that made its input, and runs the one ``after`` it, if it is
given one.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import resnet as kernels
from ...kernels.tiling import NORM_CHANNELS
from ..backend import refuse_second_derivative
from .conv import Conv, Gradients, Saved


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


def normalize_and_activate(
    source: Tensor,
    norm: nn.BatchNorm2d,
    prelu: nn.PReLU,
    *,
    before: Conv | None = None,
    after: Conv | None = None,
) -> Tensor:
    """Give ``after(prelu(norm(source)))`` for ``[B, C, H, W]`` and a slope a channel, channels-last."""
    parameters = norm.weight, norm.bias, prelu.weight, after and after.weight
    return _NormPReLU.apply(channels_last(source), norm, (before, after), *parameters)


def join_and_normalize(
    branch: Tensor,
    norm: nn.BatchNorm2d,
    next_norm: nn.BatchNorm2d,
    *,
    prelu: nn.PReLU | None = None,
    skip: Tensor | None = None,
    skip_norm: nn.BatchNorm2d | None = None,
    strided: bool = False,
    before: Conv | None = None,
    after: Conv | None = None,
) -> tuple[Tensor, Tensor]:
    """End one residual block and start the next: ``x = prelu(norm(branch)) + skip_norm(skip)``.

    What is None is left out. All maps are ``[B, C, H, W]``, of one dtype.

    Returns:
        ``after(next_norm(x))``, and ``x`` for the next skip path, or if that is ``strided``
        ``x[:, :, ::2, ::2]``.
    """
    return _NormAddNorm.apply(
        channels_last(branch),
        None if skip is None else channels_last(skip),
        (norm, skip_norm, next_norm),
        (before, after),
        strided,
        *(norm.weight, norm.bias, None if prelu is None else prelu.weight),
        *((None, None) if skip_norm is None else (skip_norm.weight, skip_norm.bias)),
        *(next_norm.weight, next_norm.bias, after and after.weight),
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


def _output(layer: Any, norm: Any, after: Conv | None, *, reverse: bool) -> tuple[Tensor, Saved]:
    """Give the layer's output or its convolution, and what the latter's backward pass needs."""
    if after is None:
        return kernels.batch_norm.apply(*layer, reverse=reverse), ()
    return after.forward(layer, norm, reverse=reverse)


def _output_backward(ctx: Any, gradient: Tensor | None, layer: Any, saved: Saved, *, peak: bool) -> Gradients:
    after, gradient = ctx.convs[1], None if gradient is None else channels_last(gradient)
    received = gradient if after is None else after.receive(gradient)
    if after is None or received is None:
        return torch.zeros_like(layer.source) if gradient is None else gradient, None, None
    return after.backward(received, saved, layer, peak=peak, learns=ctx.needs_input_grad[-1])


def _input_grad(ctx: Any, gradient: Tensor, layer: Any, sums: Any, *, reverse: bool) -> Tensor | None:
    if not ctx.needs_input_grad[0]:
        return None
    before = ctx.convs[0]
    finish = kernels.batch_norm_backward.input_grad if before is None else before.pass_back
    return finish(gradient, layer, sums, reverse=reverse)


class _NormPReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, norm: Any, convs: Any, *parameters: Any) -> Tensor:
        before, after = ctx.convs = convs
        stats = _batch_stats(norm, source, before and before.take_moments())
        layer = kernels.batch_norm_backward.Layer(source, stats, parameters[2])
        output, saved = _output(layer, norm, after, reverse=False)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*layer, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        backward, before = kernels.batch_norm_backward, ctx.convs[0]
        source, stats, slopes, *saved = ctx.saved_tensors
        layer, peak = backward.Layer(source, stats, slopes), bool(before and before.needs_peak)
        gradient, sums, weight_grad = _output_backward(ctx, grad_output, layer, saved, peak=peak)
        sums = sums or backward.reduce(gradient, layer, peak=peak)
        source_grad = _input_grad(ctx, gradient, layer, sums, reverse=False)
        return source_grad, None, None, *sums.gradients.unbind(), weight_grad


class _NormAddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, branch: Tensor, skip: Tensor | None, norms: Any, convs: Any, strided: bool, *parameters: Any
    ) -> tuple[Tensor, Tensor]:
        (norm, skip_norm, next_norm), slopes = norms, parameters[2]
        before, after = ctx.convs = convs
        stats = _batch_stats(norm, branch, before and before.take_moments())
        skip_stats = None if skip_norm is None or skip is None else _batch_stats(skip_norm, skip)
        summed = torch.empty_like(branch)
        subsampled = (
            torch.empty_like(branch[:, :, ::2, ::2], memory_format=torch.channels_last) if strided else None
        )
        sums = kernels.batch_norm.add_residual(
            (branch, stats, slopes), (skip, skip_stats), summed, subsampled
        )
        outer = kernels.batch_norm_backward.Layer(summed, _batch_stats(next_norm, summed, sums))
        output, saved = _output(outer, next_norm, after, reverse=True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            summed,
            outer.stats,
            branch,
            stats,
            slopes,
            None if skip_stats is None else skip,
            skip_stats,
            *saved,
        )
        return output, summed if subsampled is None else subsampled

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, skip_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        backward, before = kernels.batch_norm_backward, ctx.convs[0]
        summed, next_stats, branch, stats, slopes, skip, skip_stats, *saved = ctx.saved_tensors
        outer, inner = backward.Layer(summed, next_stats), backward.Layer(branch, stats, slopes)
        extra = None if skip_grad is None else channels_last(skip_grad)

        gradient, outer_sums, weight_grad = _output_backward(ctx, grad_output, outer, saved, peak=False)
        outer_sums = outer_sums or backward.reduce(gradient, outer)
        gradient, sums = backward.input_grad_and_reduce(
            gradient, outer, outer_sums, extra, inner, peak=bool(before and before.needs_peak)
        )
        branch_grad = _input_grad(ctx, gradient, inner, sums, reverse=True)
        skip_norm_grads: tuple[Tensor | None, ...] = None, None
        if skip is not None:
            shortcut = backward.Layer(skip, skip_stats)
            skip_sums = backward.reduce(gradient, shortcut)
            gradient = backward.input_grad(gradient, shortcut, skip_sums, reverse=False)
            skip_norm_grads = skip_sums.gradients.unbind()
        return (  # for the five inputs, norm and PReLU, skip_norm, next_norm and the convolution
            *(branch_grad, gradient if ctx.needs_input_grad[1] else None, None, None, None),
            *(*sums.gradients.unbind(), None)[:3],
            *skip_norm_grads,
            *outer_sums.gradients.unbind(),
            weight_grad,
        )
