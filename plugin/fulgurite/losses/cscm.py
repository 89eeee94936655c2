"""CSCM's weighting of region proposals on a schedule, and the image-level loss that uses it."""

import torch
from torch import Tensor, nn

from ..ops.backend import working_dtype
from ..ops.checks import check_floats, check_number, check_shape, check_tensor, require
from ..ops.cscm import (
    check_cscm_settings,
    check_maps_and_regions,
    check_regions,
    clip_edge_boxes,
    cscm_weights,
)

_MIN_SUM, _MAX_SUM = 1e-30, 1 - 1e-7


class CSCMWeighting(nn.Module):
    """CSCM weights for region proposals, on a schedule.

    It gives :func:`fulgurite.functional.cscm_weights` during a range of training calls, and ones outside it.
    Calls in eval mode are not counted. The count is in the state dict. Keep the call out of compiled and
    activation-checkpointed regions, which would repeat or freeze the count.

    Args:
        start_batch: The first training call that is weighted, counting from 0.
        stop_batch: The first that no longer is; None for never.
        fg_threshold: A pixel is foreground if its absolute value is at least this.
        context_scale: Size ratio of the outer box to the box, and of the box to the inner one.
        area_sqrt: Divide the counts by the root of their area, not by the area.
        continuous: The boxes are torchvision's, and not inclusive pixels. Either way, a box that ends at
            its image's width or height covers the last pixel.
    """

    continuous = False  # for a module that was pickled without it

    def __init__(
        self,
        *,
        start_batch: int = 0,
        stop_batch: int | None = None,
        fg_threshold: float = 0.1,
        context_scale: float = 1.8,
        area_sqrt: bool = True,
        continuous: bool = False,
    ) -> None:
        super().__init__()
        check_number("start_batch", start_batch, at_least=0)
        if stop_batch is not None:
            check_number("stop_batch", stop_batch, at_least=start_batch)
        check_cscm_settings(fg_threshold, context_scale, area_sqrt, continuous)
        self.start_batch, self.stop_batch = start_batch, stop_batch
        self.fg_threshold, self.context_scale, self.area_sqrt = fg_threshold, context_scale, area_sqrt
        self.continuous = continuous
        self.batches_seen = 0  # not a buffer: reading one would wait for the GPU

    @property
    def active(self) -> bool:
        """Whether the next call reads the maps. If not, the caller need not make them."""
        return self.start_batch <= self.batches_seen and (
            self.stop_batch is None or self.batches_seen < self.stop_batch
        )

    def forward(
        self,
        maps: Tensor | None,
        labels: Tensor,
        predictions: Tensor,
        rois: Tensor,
        image_sizes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Give the weights, ``[R, C]``, and the positive and the negative labels, each ``[B, C]``.

        Args:
            maps: Class maps, ``[B, C, H, W]``. They may be None unless ``active``.
            labels: 1 for each class that is present, ``[B, C]``.
            predictions: The model's probability of each class, ``[B, C]``.
            rois: Image index and corners x1, y1, x2, y2, ``[R, 5]``.
            image_sizes: In a padded batch, each image's own height and width, ``[B, 2]``.
        """
        if not self.active:
            check_regions(labels, rois)
            positives = labels.detach().to(torch.float32, copy=True)
            results = (
                positives.new_ones(rois.shape[0], labels.shape[1]),
                positives,
                torch.zeros_like(positives),
            )
        elif maps is None:
            raise ValueError(
                f"maps is None at call {self.batches_seen}. Skip them only while .active is false."
            )
        else:
            if not self.continuous:
                check_maps_and_regions(maps, labels, rois, image_sizes)
                rois = clip_edge_boxes(maps, rois, image_sizes)
            results = cscm_weights(
                maps,
                labels,
                predictions,
                rois,
                image_sizes=image_sizes,
                fg_threshold=self.fg_threshold,
                context_scale=self.context_scale,
                area_sqrt=self.area_sqrt,
                continuous=self.continuous,
            )
        self.batches_seen += self.training
        return results

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.batches_seen)

    def set_extra_state(self, state: Tensor) -> None:
        self.batches_seen = int(state)


class CSCMLoss(nn.Module):
    """Binary cross-entropy of each image's weighted sums of region scores.

    Boxes of positive weight must add up to the positive labels, and those of negative weight to the
    negative labels. With weights of 1 this is WSDDN's plain loss.
    """

    def forward(
        self,
        scores: Tensor,
        weights: Tensor,
        positive_labels: Tensor,
        negative_labels: Tensor,
        image_index: Tensor,
    ) -> Tensor:
        """Sum over classes and average over images.

        Args:
            scores: Each box's share of each class's probability, ``[R, C]``.
            weights: ``[R, C]``, within −1 and 1. At 0 the score is left out, whatever it is.
            positive_labels: ``[B, C]``.
            negative_labels: ``[B, C]``.
            image_index: Each box's image, ``[R]``; the first column of the rois will do.
        """
        check_floats("scores", scores, ("R", "C"))
        check_tensor("positive_labels", positive_labels)
        images = positive_labels.shape[0] if positive_labels.dim() else 1
        check_shape("weights", weights, scores.shape, "scores", scores)
        check_shape("positive_labels", positive_labels, (images, scores.shape[1]), "scores", scores)
        check_shape("negative_labels", negative_labels, (images, scores.shape[1]), "scores", scores)
        check_shape("image_index", image_index, scores.shape[:1], "scores", scores)
        owns = torch.arange(images, device=scores.device)[:, None] == image_index
        require(owns.any(0), "image_index must name a row of the labels")

        # A product, unlike index_add, gives the same bits each run. In float64, TF32 and autocast let it be.
        dtype = torch.float32 if scores.is_mps else torch.float64
        kept = scores.where(weights != 0, 0)  # 0 times an infinite or NaN score would be NaN
        shares = kept.to(dtype) * torch.stack([weights, -weights]).relu().to(dtype)
        with torch.autocast(scores.device.type, enabled=False):
            # Not one batched product: for a single image, torch runs its backward in Triton on any GPU.
            sums = torch.stack([owns.to(dtype) @ signed for signed in shares])
        # Rounding can push a sum past 1. Only the value is clamped, so that the gradient lives on.
        sums = sums.detach().clamp(_MIN_SUM, _MAX_SUM) + (sums - sums.detach())
        wanted = torch.stack([positive_labels.to(dtype), negative_labels.to(dtype)])
        losses = -(wanted * sums.log() + (1 - wanted) * (-sums).log1p())
        return (losses.sum() / max(images, 1)).to(working_dtype(scores))
