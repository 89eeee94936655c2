"""The objects of a detector's targets: their areas after a move, and dropping those that have left."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ops.augment.image_list import upload
from .batch_images import View, plain
from .batch_keys import EACH, Route
from .followers import Follower, Followers, name_of, tv_kind

TOLERANCE = 1e-3  # in pixels, for rounding
_LEAST_SIDE = 1 - TOLERANCE  # as torchvision's SanitizeBoundingBoxes
# These describe the image, even in a batch in which they are as long as the boxes.
_PER_IMAGE = re.compile(r"(image|img)_?(id|idx|index)|idx|index|(.*_)?(size|shape)|scale_factor")


class Objects:
    """Each image's boxes, and the entries beside them that have a row for every box in every image."""

    def __init__(self, boxes: Follower, followers: Followers) -> None:
        self._boxes = boxes
        self._counts = [0 if part is None else len(part) for part in boxes.value]
        holder = _holder(boxes.route)
        beside = followers.unnamed | {follower.route: follower.value for follower in followers}
        masks = [follower.route for follower in followers if follower.kind == "masks"]
        self._rows = {
            route: value
            for route, value in beside.items()
            if EACH in route
            and _holder(route)[: len(holder)] == holder
            and not _PER_IMAGE.fullmatch(str(name_of(route)))
            and [_length(part, route in masks) for part in value] == self._counts
        }
        self._masks = next((route for route in masks if route in self._rows), None)
        self.areas = {route: value for route, value in self._rows.items() if name_of(route) == "area"}

    def judge(self, before: dict[Route, Any], entries: dict[Route, Any], view: View) -> Tensor:
        """Put the new areas among the moved ``entries``, and give what ``drop`` needs to know on the host.

        That is whether the boxes seem to be in another format, whether in other units, and which ones stay.
        """
        old, new = (
            torch.cat([x[:, :4] for x in side[self._boxes.route]]).float() for side in (before, entries)
        )
        old_sides, new_sides = old[:, 2:] - old[:, :2], new[:, 2:] - new[:, :2]
        for route, value in self.areas.items():
            given = torch.cat([_floats(part, old) for part in value if part is not None])
            scaled = given * self._growth(old, new_sides.prod(1), before, entries, view)
            areas = torch.where(torch.isclose(given, old_sides.prod(1), rtol=1e-3), new_sides.prod(1), scaled)
            each = zip(value, areas.split(self._counts), strict=True)
            entries[route] = [None if part is None else area for part, area in each]
        faults = torch.stack([(old_sides < 0).any(), (old <= 1).all() & (old > 0).any()])
        return torch.cat([faults, ((old_sides > 0) & (new_sides >= _LEAST_SIDE)).all(1)])

    def drop(self, entries: dict[Route, Any], verdict: Tensor) -> None:
        """Put among the moved ``entries`` the rows that stay, of everything that has rows."""
        if not any(map(tv_kind, self._boxes.value)):
            with self._boxes.blamed():
                _check_format(*verdict[:2].tolist())
        rows = {route: list(entries.get(route, value)) for route, value in self._rows.items()}
        for image, stays in enumerate(verdict[2:].split(self._counts)):
            if not stays.all():
                index = stays.nonzero()[:, 0]
                on_device = upload(index, entries[self._boxes.route][image])
                for value in rows.values():
                    value[image] = _select(value[image], index, on_device)
        entries.update(rows)

    def _growth(
        self, old: Tensor, new_area: Tensor, before: dict[Route, Any], entries: dict[Route, Any], view: View
    ) -> Tensor:
        """By what factor each object's own area changes: as its mask's, or else as if it filled its box."""
        x1, y1, x2, y2 = old.unbind(1)
        corners = torch.stack([x1, y1, x2, y1, x2, y2, x1, y2], 1).view(-1, 4, 2)
        moved = torch.cat(view.move("points", list(corners.split(self._counts))))
        (ax, ay), (bx, by) = (moved[:, 2] - moved[:, 0]).T, (moved[:, 3] - moved[:, 1]).T
        seen = new_area / (moved.amax(1) - moved.amin(1)).prod(1)
        growth = (ax * by - ay * bx).abs() / 2 / ((x2 - x1) * (y2 - y1)) * seen
        if self._masks is None:
            return growth
        was, now = (
            torch.cat([mask.flatten(1).count_nonzero(1) for mask in side[self._masks]])
            for side in (before, entries)
        )
        return torch.where(was > 0, now / was, growth)


def find_objects(followers: Followers) -> list[Objects]:
    """Give one for each list of target dicts, and for unnamed lists of boxes, by its ``"boxes"`` or first."""
    leaders: dict[Route, Follower] = {}
    for follower in sorted(followers, key=lambda follower: name_of(follower.route) != "boxes"):
        kind, route, value, key = follower
        if kind == "boxes" and EACH in (route if key is None else route[:-1]) and all(map(_has_rows, value)):
            leaders.setdefault(_holder(route), follower)
    return [Objects(boxes, followers) for boxes in leaders.values()]


def _has_rows(boxes: Any) -> bool:
    return boxes is None or (isinstance(boxes, Tensor) and (boxes.ndim == 2 or boxes.shape == (0,)))


def _holder(route: Route) -> Route:
    return tuple(step for step in route if step is not EACH)[:-1]


def _length(part: Any, is_mask: bool) -> int | None:
    if isinstance(part, Tensor | np.ndarray):
        return None if part.ndim == 0 or (is_mask and part.ndim == 2 and len(part)) else part.shape[0]
    return len(part) if isinstance(part, list | tuple) else 0 if part is None else None


def _floats(values: Any, like: Tensor) -> Tensor:
    tensor = torch.as_tensor(values, dtype=like.dtype).flatten()
    return tensor if tensor.device == like.device else upload(tensor, like)


def _select(part: Any, index: Tensor, on_device: Tensor) -> Any:
    if isinstance(part, Tensor):
        return plain(part)[index if part.is_cpu else on_device]
    if isinstance(part, np.ndarray):
        return part[index.numpy()]
    return type(part)(part[row] for row in index.tolist())


def _check_format(is_inverted: bool, is_relative: bool) -> None:
    if is_inverted or is_relative:
        fault = "lie between 0 and 1" if is_relative else "have one that ends before it starts"
        raise ValueError(
            f"boxes must be x1, y1, x2, y2 in pixels, but these {fault}. For another format, give "
            "tv_tensors.BoundingBoxes in pixels."
        )
