"""Which entries of a batch follow its images: those that are named, and those that say what they are."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple, Self

from torch import Tensor

from .batch_images import Images, Size, are_images, images_route, sizes_of
from .batch_keys import EACH, Key, MissingKeyError, Route, children, get, naming, route_to, spell

_TV_KINDS = {"BoundingBoxes": "boxes", "KeyPoints": "points", "Mask": "masks"}
_TARGET_KINDS = {"boxes": "boxes", "keypoints": "points"}
# Tensors under these names are coordinates too, but in no agreed format.
_LIKELY_KINDS = {**_TARGET_KINDS, "bbox": "boxes", "bboxes": "boxes", "landmarks": "points"}
_SCALARS = {str, bytes, int, float, bool, type(None)}


class Keys(NamedTuple):
    """What a callback was told: its images' key, each follower's kind and key, and kinds to leave alone."""

    images: Key
    named: list[tuple[str, Key]]
    ignored: set[str]

    @classmethod
    def of(cls, images: Key, **kinds: Key | Sequence[Key] | None) -> Self:
        given = {kind: [x] if isinstance(x, int | str) else x for kind, x in kinds.items() if x is not None}
        named = [(kind, key) for kind, keys in given.items() for key in keys]
        return cls(images, named, {kind for kind, keys in given.items() if not keys})


class Follower(NamedTuple):
    """Boxes, points or masks. If the route passes ``EACH``, the value has each image's, or None."""

    kind: str
    route: Route
    value: Any
    key: Key | None = None

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Say in an error which entry it is about."""
        if self.key is not None:
            with naming(self.kind, self.key):
                yield
            return
        try:
            yield
        except (TypeError, ValueError) as error:
            where = f"GPUAugmentation moves the {self.kind} at {spell(self.route)!r} with the images"
            error.args = (f"{where}: {error} To leave them as they are, pass {self.kind}=().",)
            raise


class Followers(list[Follower]):
    """Those of one batch. With ``optional``, named ones may be missing."""

    def __init__(self, batch: Any, images: Images, keys: Keys, *, optional: bool) -> None:
        self._batch, self._images, self._keys = batch, images, keys
        self._known = [images_route(batch, keys.images)]
        for kind, key in keys.named:
            with naming(kind, key), suppress(*[MissingKeyError] * optional):
                route = route_to(batch, key)
                self._known.append(route)
                value = get(batch, route)
                if isinstance(value, list | tuple):
                    route, value = route if EACH in route else (*route, EACH), list(value)
                if any(part is not None for part in parts(value)):
                    self.append(Follower(kind, route, value, key))

    @cached_property
    def sizes(self) -> list[Size]:
        return sizes_of(self._images)

    @cached_property
    def unnamed(self) -> dict[Route, Any]:
        """The batch's other entries. Those within a list that has one for each image are gathered in one."""
        found: dict[Route, Any] = {}

        def visit(node: Any, route: Route, image: int | None) -> None:
            is_list = isinstance(node, list | tuple)
            if route in self._known or (is_list and image is None and {*map(type, node)} <= _SCALARS):
                return
            if is_list and image is None and self._has_one_each(node, route):
                for index, part in enumerate(node):
                    visit(part, (*route, EACH), index)
            elif children(node) and (image is None or not is_list or _holds_tv_tensor(node)):
                for step, part in children(node).items():
                    visit(part, (*route, step), image)
            elif image is None:
                found[route] = node
            else:
                found.setdefault(route, [None] * len(self._images))[image] = node

        visit(self._batch, (), None)
        return found

    def add_unnamed(self, rivals: list[Keys]) -> None:
        """Add the ``tv_tensors``, and plain tensors under torchvision's names, that are of these images."""
        for route, value in self.unnamed.items():
            kind, is_certain = self._guess(route, value)
            if kind is None or kind in self._keys.ignored:
                continue
            follower = Follower(kind, route, value)
            with follower.blamed():
                if not self._is_ours(route, rivals):
                    continue
            if is_certain:
                self.append(follower)
            else:
                warnings.warn(
                    f"GPUAugmentation moves the images, but not the batch's {spell(route)!r}. If those are "
                    f"{kind} in the images' pixels, pass {kind}={spell(route)!r}, and otherwise {kind}=().",
                    stacklevel=1,
                )

    def _guess(self, route: Route, value: Any) -> tuple[str | None, bool]:
        """Give the entry's kind, if it has one, and whether its format is known too."""
        each = value if EACH in route else [value]
        if kind := next(filter(None, map(tv_kind, each)), None):
            return kind, True
        name = name_of(route)
        if name in ("mask", "masks"):
            least = 2 if EACH in route else 3
            shapes = [x.shape[-2:] if isinstance(x, Tensor) and x.ndim >= least else None for x in each]
            fits = any(shape == size for shape, size in zip(shapes, self.sizes, strict=False))
            return "masks" if fits or (route[-2:] == (EACH, "masks") and any(shapes)) else None, True
        if name in _TARGET_KINDS and EACH in route and any(part is not None for part in each):
            return _TARGET_KINDS[name], True
        return _LIKELY_KINDS.get(name) if any(isinstance(x, Tensor) for x in each) else None, False

    def _has_one_each(self, node: Sequence[Any], route: Route) -> bool:
        depth = len(route)
        if steps := [known[depth] for known in self._known if known[:depth] == route]:
            return EACH in steps
        if len(node) != len(self._images) or hasattr(node, "_fields"):
            return False
        if any(isinstance(x, list | tuple) and len(x) == len(node) and all(map(tv_kind, x)) for x in node):
            return len({type(part) for part in node[0]}) > 1  # pairs of boxes and masks, not a list of boxes
        return len({isinstance(x, Tensor) or type(x) for x in node if x is not None}) == 1

    def _is_ours(self, route: Route, rivals: list[Keys]) -> bool:
        """An entry belongs to the images that are nearest to it, as in a ``CombinedLoader``'s batch."""
        own = self._known[0]
        depth = _shared_steps(route, own)
        if depth + 1 < len(own) and depth < len(route):
            twin = get(self._batch, (*route[: depth + 1], *own[depth + 1 :]))
            if are_images(twin) and not _holds_tv_tensor(twin):
                return False
        depths = [-1]
        for rival in rivals:
            with suppress(MissingKeyError):
                depths.append(_shared_steps(route, route_to(self._batch, rival.images)))
                if any(spell(route_to(self._batch, key)) == spell(route) for _, key in rival.named):
                    return False
        if max(depths) == depth:
            raise ValueError("another GPUAugmentation's images are as near. Name them in the right one.")
        return max(depths) < depth


def parts(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def name_of(route: Route) -> Any:
    return next((step for step in reversed(route) if step is not EACH), None)


def tv_kind(value: Any) -> str | None:
    """A batch can hold ``tv_tensors`` only if torchvision is loaded, so it need not be imported."""
    if type(value) is Tensor or (module := sys.modules.get("torchvision.tv_tensors")) is None:
        return None
    return next(
        (kind for name, kind in _TV_KINDS.items() if isinstance(value, getattr(module, name, ()))), None
    )


def _holds_tv_tensor(node: Any) -> bool:
    if type(node) in _SCALARS:
        return False
    return tv_kind(node) is not None or any(map(_holds_tv_tensor, children(node).values()))


def _shared_steps(first: Route, second: Route) -> int:
    return len([*takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))])
