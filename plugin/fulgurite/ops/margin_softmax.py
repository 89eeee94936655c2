"""Cross-entropy over scaled cosines with a margin, from embeddings and class centres."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.tiling import MOST_SCANNED
from . import margin_softmax_passes as passes
from .backend import refuse_second_derivative, use_triton, working_dtype
from .checks import check_choice, check_device, check_floats, check_number, checked_labels
from .early_gradient import take_early_gradient, wants_early_gradient
from .margin import Margin, checked_margin, with_margin
from .reduction import REDUCTIONS, reduce_rows

_WIDEST_FUSED_ROW = 2**15  # the kernels hold a whole row in registers
# Up to this many numbers in the centres a step waits for Python, most of all on autograd's thread. So their
# gradient is formed in the forward pass, at the risk of one more pass over it to rescale it.
_LARGEST_EARLY = 2**26


def margin_softmax_loss(
    embeddings: Tensor,
    centers: Tensor,
    labels: Tensor,
    *,
    scale: float = 64.0,
    m1: float = 1.0,
    m2: float = 0.0,
    m3: float = 0.0,
    slope: str = "clamped",
    reduction: str = "mean",
) -> Tensor:
    """Give the cross-entropy of ``scale * combined_margin(cosines)``; on a GPU, without the logits.

    Args:
        embeddings: ``[B, D]``, of any length.
        centers: One row a class, ``[C, D]``, of any length.
        labels: ``[B]``; a negative one ignores its row.
        scale: Multiplies the cosines.
        m1: Multiplies the target's angle; see :func:`combined_margin`.
        m2: Adds to the target's angle.
        m3: Subtracts from the target's cosine.
        slope: ``"clamped"`` or ``"unit"``.
        reduction: ``"mean"`` over the rows kept, ``"sum"`` or ``"none"``.

    Returns:
        A float32 scalar, or ``[B]``; float64 for float64 inputs.
    """
    check_head_inputs(embeddings, centers)
    check_number("scale", scale, above=0)
    check_choice("reduction", reduction, REDUCTIONS)
    margin = checked_margin(m1, m2, m3, slope)
    fused = use_triton(embeddings, centers) and centers.shape[1] <= _WIDEST_FUSED_ROW
    labels = checked_labels(labels, "embeddings", embeddings, centers.shape[0], fused)
    if not fused:
        return reduce_rows(_plain(embeddings, centers, labels, scale, margin), labels, reduction)
    reduced, learning = torch.is_autocast_enabled(embeddings.device.type), torch.is_grad_enabled()
    wanted = learning and embeddings.requires_grad, learning and centers.requires_grad
    own = "none" if labels.shape[0] > MOST_SCANNED else reduction
    early = wants_early_gradient(wanted[1] and centers.numel() <= _LARGEST_EARLY, centers.dtype, own)
    loss = _FusedHead.apply(
        embeddings, centers, labels, (float(scale), *margin, own, reduced, *wanted), early
    )
    return loss if own == reduction else reduce_rows(loss, labels, reduction)


def check_head_inputs(embeddings: Tensor, centers: Tensor) -> None:
    check_floats("embeddings", embeddings, ("B", "D"))
    check_floats("centers", centers, ("C", "D"))
    check_device("embeddings", embeddings, "centers", centers)
    if 0 in centers.shape:
        raise ValueError(f"centers needs at least one class and one dimension, got {list(centers.shape)}.")
    if embeddings.shape[1] != centers.shape[1]:
        raise ValueError(
            f"embeddings have {embeddings.shape[1]} dimensions, but centers of shape {list(centers.shape)} "
            f"have {centers.shape[1]}. The embedding size must be that of the backbone's output."
        )


def cosines(embeddings: Tensor, centers: Tensor) -> Tensor:
    """Give ``[B, C]`` cosines in full precision, under autocast too."""
    dtype = working_dtype(embeddings, centers)
    with torch.autocast(embeddings.device.type, enabled=False):
        return F.normalize(embeddings.to(dtype)) @ F.normalize(centers.to(dtype)).T


def _plain(embeddings: Tensor, centers: Tensor, labels: Tensor, scale: float, margin: Margin) -> Tensor:
    kept = labels >= 0
    cosine = cosines(embeddings.where(kept[:, None], 1), centers)
    is_target = torch.arange(centers.shape[0], device=labels.device) == labels[:, None]
    target = scale * with_margin(cosine.where(is_target, 0).sum(1), margin)
    rivals = (scale * cosine).masked_fill(is_target, -1e30).logsumexp(1)
    # As a softplus, a well learned sample's tiny loss and gradient do not drown in 1 - p.
    return F.softplus(rivals - target, threshold=40).where(kept, 0)


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, embeddings: Tensor, centers: Tensor, labels: Tensor, settings: tuple, early: bool
    ) -> Tensor:
        inputs = embeddings, centers, labels
        loss, slopes, *saved = passes.forward(*inputs, *settings)
        ctx.settings, scale, reduced = settings, settings[0], settings[-3]
        ctx.gradient = passes.center_gradient(*inputs, slopes, saved, scale, reduced) if early else None
        ctx.save_for_backward(*inputs, slopes, *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        embeddings, centers, labels, slopes, *saved = ctx.saved_tensors
        scale, *_, reduced, for_embeddings, for_centers = ctx.settings
        slopes = slopes * (upstream[:, None] if upstream.dim() else upstream)
        gradient = take_early_gradient(ctx, upstream)
        if for_centers and gradient is None:
            gradient = passes.center_gradient(embeddings, centers, labels, slopes, saved, scale, reduced)
        return slopes[0, :, : embeddings.shape[1]] if for_embeddings else None, gradient, None, None, None
