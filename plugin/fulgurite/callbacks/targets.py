"""Move what follows a batch's images, and give it back in the form in which it came."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .batch_images import Size, View, plain, sizes_of
from .batch_keys import EACH, Route
from .followers import Follower, Followers, name_of, parts, tv_kind
from .objects import TOLERANCE, find_objects

_FORMATS = ("XYXY", "XYWH", "CXCYWH")


def exact_entries(followers: Followers) -> dict[Route, Any]:
    """Give the entries that must not be rounded to half precision."""
    areas = {route: value for objects in find_objects(followers) for route, value in objects.areas.items()}
    return areas | {follower.route: follower.value for follower in followers}


def follow(
    followers: Followers, views: list[View], flip_pairs: Sequence[Sequence[int]] | None, precision: str
) -> list[dict[Route, Any]]:
    """Give each view's new entries. Dropping objects waits for the GPU, once."""
    changes: list[dict[Route, Any]] = [{} for _ in views]
    if not followers:
        return changes
    before = {}
    for follower in followers:
        with follower.blamed():
            _check(follower, followers.sizes, precision)
            before[follower.route] = _standard(follower, followers.sizes)
            for view, entries in zip(views, changes, strict=True):
                entries[follower.route] = _moved(follower, before[follower.route], view, flip_pairs)

    groups = find_objects(followers)
    cases = [
        (objects, view, entries) for objects in groups for view, entries in zip(views, changes, strict=True)
    ]
    if cases:
        verdicts = [objects.judge(before, entries, view) for objects, view, entries in cases]
        on_host = torch.cat(verdicts).cpu().split([len(verdict) for verdict in verdicts])
        for (objects, _, entries), verdict in zip(cases, on_host, strict=True):
            objects.drop(entries, verdict)

    for view, entries in zip(views, changes, strict=True):
        sizes = sizes_of(view.images)
        for follower in followers:
            each = zip(parts(entries[follower.route]), parts(follower.value), sizes, strict=False)
            restored = [_like(*one) for one in each]
            entries[follower.route] = (
                restored if EACH in follower.route else next(iter(restored), follower.value)
            )
    return changes


def _check(follower: Follower, sizes: list[Size], precision: str) -> None:
    """Refuse what would be moved wrongly without a word. ``Augment`` checks the rest."""
    kind, route, value, key = follower
    for part in value if EACH in route else [value]:
        if part is not None and not isinstance(part, Tensor):
            raise TypeError(f"found a {type(part).__name__}, but {kind} are a tensor or a list of tensors.")
    if EACH not in route and value.shape[:1] != (len(sizes),):
        raise ValueError(
            f"{kind} of shape {list(value.shape)} lack a row for each of {len(sizes)} images. "
            "Where their number differs by image, give a list of each image's."
        )
    if len(value) != len(sizes):
        raise ValueError(f"{kind} has {len(value)} entries for {len(sizes)} images; give one an image.")
    for part, size in (
        zip(value, sizes, strict=True) if EACH in route else [(value, size) for size in set(sizes)]
    ):
        if part is None:
            continue
        if (
            kind != "masks"
            and part.dtype in (torch.float16, torch.bfloat16)
            and precision.endswith("16-true")
        ):
            raise TypeError(
                f"precision={precision!r} has rounded these {kind} to {part.dtype}."
                " Have the DataLoader yield them in float32 under this key, rather than a transfer hook."
            )
        if kind == "masks" and part.numel() and part.shape[-2:] != size:
            raise ValueError(
                f"masks of shape {list(part.shape)} do not end in the images' height and width,"
                f" {list(size)}. Resize them to match, with any channels first."
            )
        if key is None and tuple(canvas := getattr(part, "canvas_size", size)) != size:
            raise ValueError(
                f"their canvas_size is {tuple(canvas)}, but the image's height and width are {size}. Give "
                "them in the pixels of the upright image, after any EXIF rotation."
            )
        if _format(part) not in _FORMATS:
            raise ValueError(
                f"rotated boxes, such as these {_format(part)}, are not moved. Give their corners as points."
            )


def _standard(follower: Follower, sizes: list[Size]) -> Any:
    """Give plain tensors, with boxes as corners. An image without any gets an empty one."""
    if EACH not in follower.route:
        return _corners(follower.value)
    like = plain(next(part for part in follower.value if part is not None))
    standard = []
    for part, size in zip(follower.value, sizes, strict=True):
        shape = {"boxes": (4,), "points": (2,), "masks": size}[follower.kind]
        is_shapeless = part is None or (not part.numel() and (part.ndim < 2 or follower.kind == "masks"))
        standard.append(like.new_zeros(0, *shape) if is_shapeless else _corners(part))
    return standard


def _moved(follower: Follower, value: Any, view: View, flip_pairs: Sequence[Sequence[int]] | None) -> Any:
    moved = view.move(follower.kind, value, flip_pairs)
    if follower.kind != "points":
        return moved
    if follower.key is None and flip_pairs is None and (view.augment.flip or view.augment.vertical_flip):
        warnings.warn(
            "GPUAugmentation mirrors keypoints, so a left eye lands where a right one should be. Name the "
            "left and right ones, as in flip_pairs=[(1, 2)], or pass flip_pairs=() if there are none.",
            stacklevel=1,
        )
    if EACH in follower.route and name_of(follower.route) == "keypoints":
        return [_hidden_outside(*one) for one in zip(moved, sizes_of(view.images), strict=True)]
    return moved


def _hidden_outside(keypoints: Tensor, size: Size) -> Tensor:
    """As in COCO, an object's ``x, y, visibility`` are all 0 for a point that cannot be seen."""
    if keypoints.ndim != 3 or keypoints.shape[2] != 3:
        return keypoints
    x, y, visibility = keypoints.unbind(2)
    beyond = torch.stack([-x, -y, x - size[1], y - size[0]]).amax(0)
    return keypoints.where(((visibility != 0) & (beyond <= TOLERANCE))[..., None], 0)


def _format(part: Tensor) -> str:
    return getattr(getattr(part, "format", None), "name", "XYXY")


def _corners(part: Tensor) -> Tensor:
    if _format(part) == "XYXY":
        return plain(part)
    start, sides = plain(part).float().split(2, -1)
    start = start if _format(part) == "XYWH" else start - sides / 2
    return torch.cat([start, start + sides], -1)


def _like(moved: Tensor, source: Tensor | None, size: Size) -> Tensor | None:
    """Give ``moved`` the class and the box format of its ``source``."""
    if source is None or tv_kind(source) is None:
        return None if source is None else moved
    if _format(source) != "XYXY":
        start, end = moved.split(2, -1)
        moved = torch.cat([start if _format(source) == "XYWH" else (start + end) / 2, end - start], -1)
    result = moved.as_subclass(type(source))
    vars(result).update(vars(source), **({"canvas_size": size} if hasattr(source, "canvas_size") else {}))
    return result
