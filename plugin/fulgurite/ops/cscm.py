"""Weights for region proposals from the contrast of a class map around each box's edge (CSCM)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from .backend import launcher, use_triton, working_dtype
from .checks import check_device, check_flag, check_floats, check_number, check_shape, check_tensor, require

_MAX_SIDE = 2**15  # so that a map's pixels can be counted in 32 bits


def cscm_weights(
    maps: Tensor,
    labels: Tensor,
    predictions: Tensor,
    rois: Tensor,
    *,
    image_sizes: Tensor | None = None,
    fg_threshold: float = 0.1,
    context_scale: float = 1.8,
    area_sqrt: bool = True,
    continuous: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute CSCM weights for region proposals from class maps.

    A box weighs more the denser the foreground is just inside it than just outside.

    No gradient flows. Absent classes, and those where no box of the image scores above 0, get weight 1.

    Args:
        maps: Class maps at the boxes' resolution, each divided by its maximum, ``[B, C, H, W]``.
        labels: A class is present in an image at 0.5 or more, ``[B, C]``.
        predictions: The model's probability of each class, ``[B, C]``: how far a weight may move from 1.
        rois: Image index and inclusive pixel corners x1, y1, x2, y2, ``[R, 5]``. Rows may be in any order.
        image_sizes: In a padded batch, each image's own height and width, ``[B, 2]``.
        fg_threshold: A pixel is foreground if its absolute value is at least this.
        context_scale: Size ratio of the outer box to the box, and of the box to the inner one.
        area_sqrt: Divide the counts by the root of their area, which favours large boxes, not by the area.
        continuous: The corners are torchvision's, where the whole image is 0, 0, W, H, and not inclusive
            pixels, where it is 0, 0, W − 1, H − 1. Such boxes are clipped to their image.

    Returns:
        The weights, ``[R, C]`` within −1 and 1; the positive labels, which are ``labels``; and the
        negative labels, which are zeros.
    """
    check_maps_and_regions(maps, labels, rois, image_sizes)
    check_floats("predictions", predictions)
    check_shape("predictions", predictions, maps.shape[:2], "maps", maps)
    check_cscm_settings(fg_threshold, context_scale, area_sqrt, continuous)
    if image_sizes is not None:
        image_sizes = image_sizes.contiguous()
    if continuous:
        rois = _inclusive(rois, _limits(maps, rois, image_sizes))
    fused = use_triton(maps, rois)
    if not (fused and maps.is_cuda):  # there, the kernel asserts these itself
        _check_values(maps, rois, image_sizes)
    maps, labels, predictions, rois = [
        x.detach() if x.requires_grad else x for x in (maps, labels, predictions, rois)
    ]
    inputs = maps, labels.contiguous(), predictions.contiguous(), rois.contiguous(), image_sizes
    return (_fused if fused else _plain)(*inputs, float(fg_threshold), float(context_scale), bool(area_sqrt))


def check_cscm_settings(fg_threshold: float, context_scale: float, area_sqrt: bool, continuous: bool) -> None:
    check_flag("area_sqrt", area_sqrt)
    check_flag("continuous", continuous)
    check_number("fg_threshold", fg_threshold, at_least=0, at_most=1)
    check_number("context_scale", context_scale, above=1)


def check_regions(labels: Tensor, rois: Tensor) -> None:
    check_tensor("labels", labels)
    check_tensor("rois", rois)
    if labels.dim() != 2:
        raise ValueError(
            f"labels must have shape [B, C], with 1 for each class present; got {list(labels.shape)}."
        )
    if rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois must have shape [R, 5]: image index, x1, y1, x2, y2; got {list(rois.shape)}.")
    if rois.shape[0] and not labels.shape[0]:
        raise ValueError("rois holds boxes, but the batch has no images.")
    check_device("rois", rois, "labels", labels)


def check_maps_and_regions(maps: Tensor, labels: Tensor, rois: Tensor, image_sizes: Tensor | None) -> None:
    check_floats("maps", maps, ("B", "C", "H", "W"))
    check_regions(labels, rois)
    check_shape("labels", labels, maps.shape[:2], "maps", maps)
    if max(maps.shape[2:]) > _MAX_SIDE:
        raise ValueError(f"maps may have sides of at most {_MAX_SIDE} pixels, got {list(maps.shape)}.")
    if image_sizes is not None:
        check_shape("image_sizes", image_sizes, (maps.shape[0], 2), "maps", maps)


def clip_edge_boxes(maps: Tensor, rois: Tensor, image_sizes: Tensor | None) -> Tensor:
    """Let a box that ends at W or H, as only a continuous one can, end at its image's last pixel."""
    limits, rois = _limits(maps, rois, image_sizes), rois.to(working_dtype(rois))
    ends = rois[:, 3:]
    return torch.cat([rois[:, :3], torch.where(ends < limits + 0.5, ends.minimum(limits - 1), ends)], 1)


def _inclusive(rois: Tensor, limits: Tensor) -> Tensor:
    """Clip continuous boxes to ``limits``, and give their first and last pixels."""
    rois = rois.to(working_dtype(rois))
    return torch.cat([rois[:, :1], rois[:, 1:3].clamp_min(0), rois[:, 3:].minimum(limits) - 1], 1)


def _limits(maps: Tensor, rois: Tensor, image_sizes: Tensor | None) -> Tensor:
    """The width and height of each box's image, ``[R, 2]``, or of all, ``[2]``."""
    if image_sizes is None:
        return torch.stack([rois.new_full((), maps.shape[axis], dtype=torch.int64) for axis in (3, 2)])
    image = rois[:, 0].long().clamp(0, maps.shape[0] - 1)  # a wrong index is reported later, in words
    return image_sizes.long()[image].flip(1)


def _check_values(maps: Tensor, rois: Tensor, image_sizes: Tensor | None) -> None:
    index = rois[:, 0].float()
    require(
        (index >= 0) & (index < maps.shape[0]) & (index == index.floor()),
        "the first column of rois must be the index of an image of the batch",
    )
    if image_sizes is not None:
        require(
            (image_sizes >= 0).all(1)
            & (image_sizes[:, 0] <= maps.shape[2])
            & (image_sizes[:, 1] <= maps.shape[3]),
            "image_sizes must be (height, width) pairs that fit the maps",
        )


def _plain(
    maps: Tensor,
    labels: Tensor,
    predictions: Tensor,
    rois: Tensor,
    image_sizes: Tensor | None,
    fg_threshold: float,
    context_scale: float,
    area_sqrt: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, image = working_dtype(maps), rois[:, 0].long()
    positives = labels.to(dtype, copy=True)
    limits = _limits(maps, rois, image_sizes)
    corners = rois[:, 1:].to(working_dtype(rois))
    rounded = corners.floor() + (corners - corners.floor() >= 0.5)
    valid = ((corners[:, :2] > -0.5) & (rounded[:, :2] < rounded[:, 2:]) & (rounded[:, 2:] < limits)).all(
        1, True
    )
    boxes = rounded.where(valid, 0).long()

    present = positives >= 0.5
    table, slots = _foreground_table(maps, present, fg_threshold)
    scores = _frame_contrast(table, slots[image], boxes, limits, context_scale, area_sqrt, dtype)
    scores = scores.where(valid & present[image], 0)
    owner = image[:, None].expand_as(scores)
    largest = torch.zeros_like(positives).scatter_reduce(0, owner, scores, "amax")[image]
    smallest = torch.zeros_like(positives).scatter_reduce(0, owner, scores, "amin")[image]
    relative = (scores / torch.where(scores >= 0, largest, -smallest)).where(valid, -1)
    prediction = predictions.to(dtype)[image]
    weights = (prediction * relative + (1 - prediction)).where(largest > 0, 1)
    return weights, positives, torch.zeros_like(positives)


def _foreground_table(maps: Tensor, present: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Give summed-area tables, ``[planes, H + 1, W + 1]``, and which one each of ``[B, C]`` has.

    Only on the CPU can the absent classes be left out without waiting for the device.
    """
    if maps.device.type == "cpu" and not torch.compiler.is_compiling() and present.any():
        planes, slots = maps[present], (present.flatten().cumsum(0) - 1).clamp_min(0)
    else:
        planes, slots = maps.flatten(0, 1), torch.arange(present.numel(), device=maps.device)
    foreground = F.pad(planes.to(working_dtype(maps)).abs() >= threshold, (1, 0, 1, 0))
    return foreground.cumsum(2, dtype=torch.int32).cumsum(1, dtype=torch.int32), slots.view(present.shape)


def _frame_contrast(
    table: Tensor,
    slots: Tensor,
    boxes: Tensor,
    limits: Tensor,
    context_scale: float,
    area_sqrt: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Score ``[R, 4]`` whole-pixel boxes on the planes in ``slots``; ``limits`` is width, height."""
    twice_centre, length = boxes[:, :2] + boxes[:, 2:] + 1, (boxes[:, 2:] - boxes[:, :2]).float()

    def count_and_area(length: Tensor) -> tuple[Tensor, Tensor]:
        length = length.clamp_max(2 * _MAX_SIDE)  # whole numbers from here on, so halves round exactly
        x1, y1 = ((twice_centre - length.ceil().long()) // 2).clamp_min(0)[..., None].unbind(1)
        x2, y2 = ((twice_centre + length.floor().long()) // 2 + 1).minimum(limits)[..., None].unbind(1)
        count = table[slots, y2, x2] - table[slots, y2, x1] - table[slots, y1, x2] + table[slots, y1, x1]
        return count, (x2 - x1) * (y2 - y1)

    def density(outer: tuple[Tensor, Tensor], inner: tuple[Tensor, Tensor]) -> Tensor:
        area = (outer[1] - inner[1]).clamp_min(1).to(dtype)
        return (outer[0] - inner[0]) / (area.sqrt() if area_sqrt else area)

    scale = torch.full_like(length, context_scale)  # a plain number would be inverted and multiplied
    box = count_and_area(length)
    return density(box, count_and_area(length / scale)) - density(count_and_area(length * scale), box)


def _empty_results(
    maps: Tensor, labels: Tensor, _: Tensor, rois: Tensor, *rest: object
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        maps.new_empty(rois.shape[0], maps.shape[1], dtype=torch.float32),
        maps.new_empty(labels.shape, dtype=torch.float32),
        maps.new_empty(labels.shape, dtype=torch.float32),
    )


@launcher("cscm_weights", _empty_results)
def _fused(
    maps: Tensor,
    labels: Tensor,
    predictions: Tensor,
    rois: Tensor,
    image_sizes: Tensor | None,
    fg_threshold: float,
    context_scale: float,
    area_sqrt: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    results = _empty_results(maps, labels, predictions, rois)
    kernels.cscm.cscm_weights(
        maps, labels, predictions, rois, image_sizes, results, fg_threshold, context_scale, area_sqrt
    )
    return results
