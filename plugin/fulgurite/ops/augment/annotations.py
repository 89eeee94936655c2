"""Move points, boxes and masks the way ``augment`` moves the pixels.

Coordinates are continuous and 0-based: the centre of the first pixel is (0.5, 0.5).
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..augment_params import AugmentParams, check_params
from ..checks import check_tensor
from .canvas import adjugate, project, reads_whole_image, sampling_grid

Annotations = Tensor | Sequence[Tensor]
Pair = tuple[int, int]

_INVERSION_STEPS, _DAMPING = 32, 0.7
# Few of torch's ops take the wide unsigned dtypes, so such masks move as signed ones with the same bits.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_POINTS_PER_EDGE = 33  # an elastic field bends a box's edges, so its corners alone do not bound it


def move_points(
    points: Annotations,
    params: AugmentParams,
    image_size: Pair,
    size: Pair,
    flip_pairs: Sequence[Sequence[int]],
) -> Annotations:
    """Move ``[N, ..., K, 2+]`` points, or a list of each image's. Columns after x and y are kept."""
    moved = _move_rows("points", 2, _points, points, params, image_size, size)
    if not flip_pairs:
        return moved
    mirrored = params.flip > 0
    if params.homography is not None:
        mirrored = mirrored != (_determinants(params.homography.float()) < 0)
    if isinstance(moved, Tensor):
        return _swapped(moved, mirrored, flip_pairs)
    return [_swapped(item[None], mirrored[i : i + 1], flip_pairs)[0] for i, item in enumerate(moved)]


def move_boxes(
    boxes: Annotations, params: AugmentParams, image_size: Pair, size: Pair, padding: str
) -> Annotations:
    """Move ``[N, ..., 4+]`` boxes, or a list of each image's. Columns after the corners are kept."""
    return _move_rows("boxes", 4, partial(_boxes, padding=padding), boxes, params, image_size, size)


def move_masks(masks: Annotations, params: AugmentParams, size: Pair, padding: str) -> Annotations:
    """Move ``[N, ..., H, W]`` masks, or a list of each image's, without blending their values."""
    _check_movable("masks", params)
    if not isinstance(masks, Tensor):
        _check_list("masks", masks, params)
        return [_masks(mask[None], _one_draw(params, i), size, padding)[0] for i, mask in enumerate(masks)]
    return _masks(masks, params, size, padding)


def _check_movable(name: str, params: AugmentParams) -> None:
    if getattr(params, "policy", None) is not None or getattr(params, "mix", None) is not None:
        raise ValueError(
            f"{name} cannot follow policy, mixup or cutmix, which are for whole images' labels. "
            "Use degrees, shear, brightness and the like instead."
        )


def _swapped(points: Tensor, mirrored: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Exchange the pairs of ``[N, ..., K, 2+]`` points in the ``mirrored`` images."""
    if not points.numel():
        return points
    count, named = points.shape[-2] if points.dim() > 2 else 1, [index for pair in pairs for index in pair]
    if any(len(pair) != 2 for pair in pairs) or len(set(named) & set(range(count))) < len(named):
        raise ValueError(
            f"flip_pairs must be pairs of points from 0 to {count - 1}, each named once; got {pairs}."
        )
    columns = list(points.unbind(-2))
    for left, right in pairs:
        columns[left], columns[right] = columns[right], columns[left]
    return torch.where(mirrored.view(-1, *[1] * (points.dim() - 1)), torch.stack(columns, -2), points)


def _determinants(matrices: Tensor) -> Tensor:
    return (matrices[:, 0] * adjugate(matrices)[:, :, 0]).sum(1)


def _check_list(name: str, items: Sequence[Tensor], params: AugmentParams) -> None:
    if not isinstance(items, list | tuple):
        raise TypeError(f"{name} must be a tensor or a list of each image's, got {type(items).__name__}.")
    if len(items) != len(params.angle):
        raise ValueError(
            f"{name} has {len(items)} entries for {len(params.angle)} images; give one an image."
        )
    for index, item in enumerate(items):
        check_tensor(f"{name}[{index}]", item)


def _one_draw(params: AugmentParams, index: int) -> AugmentParams:
    values = {field.name: getattr(params, field.name) for field in fields(params)}
    return AugmentParams(**{name: x[index : index + 1] for name, x in values.items() if x is not None})


def _move_rows(
    name: str,
    columns: int,
    move: Callable[[Tensor, AugmentParams, Pair, Pair], Tensor],
    items: Annotations,
    params: AugmentParams,
    image_size: Pair,
    size: Pair,
) -> Annotations:
    """Bring the coordinates to ``[N, K, columns]``, move them, and give them their shape back."""
    _check_movable(name, params)
    count = len(params.angle)
    if isinstance(items, Tensor):
        if items.dim() < 2 or len(items) != count:
            raise ValueError(
                f"{name} must have shape [{count}, ..., {columns}] for {count} images, "
                f"got {list(items.shape)}. Where their number differs by image, give a list of each image's."
            )
        check_params(params, name, items, count, size)
        rows = _coordinates(name, items, columns).view(count, items.shape[1:-1].numel(), columns)
        return _with_coordinates(items, move(rows, params, image_size, size))
    _check_list(name, items, params)
    if not items:
        return []
    check_params(params, name, items[0], count, size)
    ragged = [_coordinates(f"{name}[{index}]", item, columns) for index, item in enumerate(items)]
    moved = move(pad_sequence(ragged, batch_first=True), params, image_size, size)
    return [_with_coordinates(item, moved[i, : len(ragged[i])]) for i, item in enumerate(items)]


def _coordinates(name: str, item: Tensor, columns: int) -> Tensor:
    if item.numel() and (item.dim() == 0 or item.shape[-1] < columns):
        raise ValueError(f"{name} must have {columns} coordinates on its last axis, got {list(item.shape)}.")
    return item.detach().float()[..., :columns].reshape(-1, columns).contiguous()


def _with_coordinates(item: Tensor, moved: Tensor) -> Tensor:
    if not item.numel():
        return item.float()
    columns = moved.shape[-1]
    return torch.cat([moved.reshape(*item.shape[:-1], columns), item[..., columns:].float()], -1)


def _on_canvas(
    x: Tensor, y: Tensor, params: AugmentParams, image_size: Pair, size: Pair
) -> tuple[Tensor, Tensor]:
    """Take positions in the image, each ``[N, K]``, to the canvas."""
    if params.window is None:
        return x + (size[1] - image_size[1]) // 2, y + (size[0] - image_size[0]) // 2
    x1, y1, x2, y2 = params.window.float()[..., None].unbind(1)
    return (x - x1) * (size[1] / (x2 - x1)), (y - y1) * (size[0] / (y2 - y1))


def _points(points: Tensor, params: AugmentParams, image_size: Pair, size: Pair) -> Tensor:
    x, y = _on_canvas(points[..., 0], points[..., 1], params, image_size, size)
    return torch.stack(_output_positions(x, y, params, size), -1)


def _boxes(boxes: Tensor, params: AugmentParams, image_size: Pair, size: Pair, *, padding: str) -> Tensor:
    """Bound the moved outline of each box's readable part. A box with no such part gets no area."""
    height, width = size
    x, y = _on_canvas(boxes[..., 0::2].flatten(1), boxes[..., 1::2].flatten(1), params, image_size, size)
    gone = torch.zeros_like(boxes[..., :1], dtype=torch.bool)
    if not reads_whole_image(params, padding):
        gone = ((x[:, 1::2] <= 0) | (x[:, 0::2] >= width) | (y[:, 1::2] <= 0) | (y[:, 0::2] >= height))[
            ..., None
        ]
        x, y = x.clamp(0, width), y.clamp(0, height)
    x1, x2, y1, y2 = x[:, 0::2, None], x[:, 1::2, None], y[:, 0::2, None], y[:, 1::2, None]
    count = 2 if params.displacement is None else _POINTS_PER_EDGE
    steps = torch.linspace(0, 1, count, dtype=boxes.dtype, device=boxes.device)
    along_x, along_y = x1.lerp(x2, steps), y1.lerp(y2, steps)
    x = torch.cat([along_x, along_x, x1.expand_as(along_y), x2.expand_as(along_y)], 2)
    y = torch.cat([y1.expand_as(along_x), y2.expand_as(along_x), along_y, along_y], 2)
    moved_x, moved_y = _output_positions(x.flatten(1), y.flatten(1), params, size)
    outline = torch.stack([moved_x.clamp(0, width).view_as(x), moved_y.clamp(0, height).view_as(y)], -1)
    low, high = outline.amin(2), outline.amax(2)
    return torch.cat([low, low.where(gone, high)], -1)


def _output_positions(x: Tensor, y: Tensor, params: AugmentParams, size: Pair) -> tuple[Tensor, Tensor]:
    """Find the output positions that read the canvas positions ``x`` and ``y``, each ``[N, K]``."""
    height, width = size
    angle = params.angle.float()[:, None]
    cos, sin = angle.cos(), angle.sin()
    shift_x, shift_y = params.translate.float()[..., None].unbind(1)
    zoom_x, zoom_y = params.scale.float()[..., None].unbind(1)
    middle_x, middle_y = width / 2 + 0.5, height / 2 + 0.5  # the warp turns about pixel (W/2, H/2)

    inverse = None
    if params.homography is not None:
        inverse = (
            adjugate(params.homography.float()) / _determinants(params.homography.float())[:, None, None]
        )[:, None]

    def undo_affine(u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        u, v = u - middle_x, v - middle_y
        u, v = (
            (u * cos - v * sin) * zoom_x + shift_x + middle_x,
            (u * sin + v * cos) * zoom_y + shift_y + middle_y,
        )
        if inverse is None:
            return u, v
        u, v, depth = project(inverse, u, v)
        depth = depth.clamp_min(1e-6)  # what lies beyond the horizon goes far out
        return u / depth, v / depth

    out_x, out_y = undo_affine(x, y)
    if params.displacement is not None and x.numel():
        # The field is indexed by the answer, so iterate. Damped steps also settle where the field is steep.
        field = params.displacement.float()
        for _ in range(_INVERSION_STEPS):
            grid = torch.stack([out_x * (2 / width) - 1, out_y * (2 / height) - 1], -1)[:, None]
            dx, dy = F.grid_sample(field, grid, padding_mode="border", align_corners=False)[:, :, 0].unbind(1)
            next_x, next_y = undo_affine(x - dx, y - dy)
            out_x, out_y = out_x.lerp(next_x, _DAMPING), out_y.lerp(next_y, _DAMPING)
    return torch.where(params.flip[:, None] > 0, width - out_x, out_x), out_y


def _masks(masks: Tensor, params: AugmentParams, size: Pair, padding: str) -> Tensor:
    count = len(params.angle)
    if masks.dim() < 3 or len(masks) != count:
        raise ValueError(
            f"masks must have shape [{count}, ..., H, W] for {count} images, got {list(masks.shape)}."
        )
    check_params(params, "masks", masks, count, size)
    planes = masks.detach().reshape(count, masks.shape[1:-2].numel(), *masks.shape[-2:])
    if not planes.numel():
        return masks.new_zeros(*masks.shape[:-2], *size)
    grid = sampling_grid(
        planes.view(_SIGNED.get(masks.dtype, masks.dtype)), params, size, padding, torch.float32
    )
    moved = grid.gather((grid.y + 0.5).long(), (grid.x + 0.5).long())
    return moved.masked_fill(~grid.inside[:, None], 0).view(masks.dtype).view(*masks.shape[:-2], *size)
