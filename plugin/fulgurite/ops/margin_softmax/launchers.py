"""The fused margin softmax's launches, which ``torch.compile`` sees as one op each.

The embeddings' gradient needs ``grad_output`` only as a factor for each row, so the forward pass forms it
while each chunk is at hand.
"""

from typing import Any

import torch
from torch import Tensor

from ...kernels import margin_softmax as kernels
from ...kernels.tiling import DIM_TILE, round_up
from ..backend import launcher
from .chunk_loop import CenterRows, ChunkLoop, FusedChunkLoop, empty_row_max_and_exp_logits, normalize_and_pad


def fused_loop(
    embeddings: Tensor,
    labels: Tensor,
    rows: CenterRows,
    scale: float,
    autocast: bool,
    row_max: Tensor | None,
    exp_logits: Tensor,
) -> FusedChunkLoop:
    normalized = normalize_and_pad(embeddings, torch.float16 if autocast else torch.float32)
    return FusedChunkLoop(normalized, labels, rows, scale, row_max, exp_logits)


def empty_grads(embeddings: Tensor, wanted: bool) -> Tensor:
    """Allocate ``[3, B, D]``: the embeddings' gradient, their target centres', and the ``grad_factor``."""
    samples, width = embeddings.shape
    return embeddings.new_empty(3, samples if wanted else 0, round_up(width, DIM_TILE), dtype=torch.float32)


def loss_from_loop(
    loop: ChunkLoop,
    embeddings: Tensor,
    grads: Tensor,
    margin: tuple[float, float, float, bool],
    reduction: str,
    needs_embedding_grad: bool,
) -> Tensor:
    """Run the chunk loop, add the targets, fill in ``grads`` unless it is empty, and give the loss."""
    exp_sums, weighted_centers = loop.sums(needs_embedding_grad)
    inputs = embeddings, loop.rows.centers, loop.labels, exp_sums, loop.row_max, weighted_centers
    wanted = grads if grads.numel() else None
    losses = kernels.target.loss_and_grads(*inputs, wanted, loop.scale, margin, reduction == "mean")
    return losses if reduction == "none" else losses.sum()


def _empty_loss(
    embeddings: Tensor, centers: Tensor, labels: Tensor, scale: float, *rest: Any
) -> tuple[Tensor, ...]:
    *_, reduction, autocast, needs_embedding_grad, needs_center_grad = rest
    grads = empty_grads(embeddings, needs_embedding_grad or needs_center_grad)
    saved = empty_row_max_and_exp_logits(embeddings, centers.shape[0], scale, autocast and needs_center_grad)
    return grads.new_zeros(labels.shape if reduction == "none" else ()), grads, *saved


@launcher("margin_softmax_forward", _empty_loss)
def loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    scale: float,
    m1: float,
    m2: float,
    m3: float,
    unit_slope: bool,
    reduction: str,
    autocast: bool,
    needs_embedding_grad: bool,
    needs_center_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give the loss, the ``grads``, the ``row_max`` and the saved ``exp_logits``."""
    grads = empty_grads(embeddings, needs_embedding_grad or needs_center_grad)
    saved = empty_row_max_and_exp_logits(embeddings, centers.shape[0], scale, autocast and needs_center_grad)
    if not embeddings.shape[0]:
        return grads.new_zeros(0 if reduction == "none" else ()), grads, *saved
    loop = fused_loop(embeddings, labels, CenterRows(centers), scale, autocast, *saved)
    margin = m1, m2, m3, unit_slope
    return loss_from_loop(loop, embeddings, grads, margin, reduction, needs_embedding_grad), grads, *saved


def _empty_sums(
    embeddings: Tensor, centers: Tensor, _: Tensor, index: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sub_centers, scale, autocast, needs_embedding_grad, needs_center_grad = settings
    (samples, width), size = embeddings.shape, CenterRows(centers, sub_centers, index).size
    return (
        embeddings.new_zeros(samples, dtype=torch.float32),
        embeddings.new_zeros(samples if needs_embedding_grad else 0, width, dtype=torch.float32),
        *empty_row_max_and_exp_logits(embeddings, size, scale, autocast and needs_center_grad),
    )


@launcher("margin_softmax_negatives", _empty_sums)
def negative_sums(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    index: Tensor | None,
    sub_centers: int,
    scale: float,
    autocast: bool,
    needs_embedding_grad: bool,
    needs_center_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give :meth:`ChunkLoop.sums`, the ``row_max`` and the saved ``exp_logits``."""
    settings = sub_centers, scale, autocast, needs_embedding_grad, needs_center_grad
    results = _empty_sums(embeddings, centers, labels, index, *settings)
    if embeddings.shape[0]:
        rows = CenterRows(centers, sub_centers, index)
        loop = fused_loop(embeddings, labels, rows, scale, autocast, *results[2:])
        exp_sums, weighted_centers = loop.sums(needs_embedding_grad)
        torch.sum(exp_sums, 0, out=results[0])
        if weighted_centers is not None:
            results[1].copy_(weighted_centers.sum(0)[:, : embeddings.shape[1]])
    return results


@launcher("margin_softmax_backward", lambda embeddings, centers, *_: centers.new_empty(centers.shape))
def center_gradient(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    index: Tensor | None,
    sub_centers: int,
    scale: float,
    autocast: bool,
    saved: list[Tensor],
    grad_factor: Tensor,
    targets: Tensor,
    target_grads: Tensor,
) -> Tensor:
    """Give :func:`dense_gradient` from a forward pass's inputs and ``saved`` row_max and exp_logits."""
    if not embeddings.shape[0]:
        return centers.new_zeros(centers.shape)
    loop = fused_loop(embeddings, labels, CenterRows(centers, sub_centers, index), scale, autocast, *saved)
    return dense_gradient(loop, grad_factor.contiguous(), targets, target_grads.contiguous())


def dense_gradient(loop: ChunkLoop, grad_factor: Tensor, targets: Tensor, target_grads: Tensor) -> Tensor:
    """Give the gradient for all centres: the negatives' part, plus each target row's own."""
    centers, index = loop.rows.centers, loop.rows.index
    gradient = centers.new_empty(loop.rows.size, centers.shape[1])
    for chunk in loop.chunks:
        loop.write_gradient(chunk, grad_factor, gradient[chunk])
    loop.add_to_targets(gradient, target_grads, loop.rows.positions(targets))
    return gradient if index is None else centers.new_zeros(centers.shape).index_copy_(0, index, gradient)
