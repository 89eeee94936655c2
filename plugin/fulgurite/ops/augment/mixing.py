"""Mixup and CutMix: each image, and its label, with the one before it in the batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import augment as kernels
from ..augment_params import PackedParams
from ..backend import launcher, use_triton, use_triton_eagerly
from ..checks import check_count, check_device, check_tensor, checked_labels
from .canvas import box_mask


class MixedLabels(NamedTuple):
    """The two labels of each mixed image. Its loss is the weighted mean of the two labels' losses.

    Attributes:
        first: The images' own labels, ``[N, ...]``.
        second: Those of the images that were mixed in.
        weight: The first's share, ``[N]``.
    """

    first: Tensor
    second: Tensor
    weight: Tensor


def mix_images(images: Tensor, params: PackedParams) -> Tensor:
    """Mix dense ``[N, C, H, W]`` images, if the draws say so."""
    if "mix" not in params.fields:
        return images
    share, boxes = params.fields["mix"], params.fields.get("cutmix")
    if use_triton(images, share):
        return _fused(images, share, boxes)
    weight = share.view(-1, 1, 1, 1)
    if boxes is not None:
        is_cut = (boxes[:, 2:] > boxes[:, :2]).all(1).view(-1, 1, 1, 1)
        weight = torch.where(is_cut, box_mask(boxes, images).to(weight.dtype), weight)
    own = images.to(weight.dtype)
    return torch.empty_like(images).copy_(own.lerp(own.roll(1, 0), weight))


@launcher("mix", lambda images, *_: torch.empty_like(images))
def _fused(images: Tensor, share: Tensor, boxes: Tensor | None) -> Tensor:
    return kernels.mix.mix(images, share, boxes)


def _check_labels(labels: Tensor, share: Tensor) -> None:
    check_tensor("labels", labels)
    if labels.shape[:1] != share.shape:
        raise ValueError(f"labels must have a row for each of {len(share)} images, got {list(labels.shape)}.")
    check_device("labels", labels, "images", share)


def pair_labels(labels: Tensor, share: Tensor) -> MixedLabels:
    _check_labels(labels, share)
    return MixedLabels(labels, labels.roll(1, 0), 1 - share)


def soft_labels(labels: Tensor, share: Tensor, num_classes: int | None) -> Tensor:
    """Blend labels ``[N, ...]``. Integers ``[N]`` are classes, and become rows of probabilities first."""
    _check_labels(labels, share)
    is_whole = not labels.is_floating_point()
    if is_whole and labels.dim() == 2 and labels.shape[1] == 1 and num_classes != 1:
        labels = labels[:, 0]
    if is_whole and labels.dim() > 1 and labels.shape[1:] != (num_classes or labels.shape[1],):
        raise ValueError(
            "Integer labels are class indices [N], or rows of 0 and 1 [N, classes]; "
            f"got {list(labels.shape)}. To blend them as numbers, convert them with .float()."
        )
    if is_whole and labels.dim() == 1:
        if num_classes is None:
            raise ValueError("Mixing class indices needs num_classes, the width of the soft labels.")
        check_count("num_classes", num_classes)
        fused = share.dtype == torch.float32 and not share.requires_grad and use_triton_eagerly(share)
        labels = checked_labels(labels, "images", share, num_classes, fused)
        if fused:
            return kernels.mix.soft_labels(labels, share.contiguous(), int(num_classes))
        labels = labels[:, None] == torch.arange(num_classes, device=labels.device)
    own = labels.to(torch.promote_types(labels.dtype, share.dtype))
    return own.lerp(own.roll(1, 0), share.to(own.dtype).view(-1, *[1] * (own.dim() - 1)))
