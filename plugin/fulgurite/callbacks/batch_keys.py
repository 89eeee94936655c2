"""Reading and replacing the entries of a batch, whatever holds them, without changing the original.

A key is a position, a name, or a dotted path of them. A name applied to a list of per-image records
reaches into each, so ``"1.boxes"`` reads torchvision's ``(images, targets)`` as a list of tensors.
"""

import copy
import dataclasses
from collections import UserDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

Key = int | str
Route = tuple[Any, ...]  # the positions and names that lead to an entry
EACH = ...  # the step into every entry of a list that has one for each image


class MissingKeyError(ValueError):
    """The batch has nothing under a key."""


def read(batch: Any, key: Key) -> Any:
    """Give the entry under ``key``."""
    step, rest = _first_step(batch, key)
    if step is None:
        return [read(record, key) for record in batch]
    entry = _entry(batch, step)
    return entry if rest is None else read(entry, rest)


def replace(batch: Any, key: Key, value: Any) -> Any:
    """Give a batch of the same type with ``value`` under ``key``. Everything else is shared."""
    return put(batch, {route_to(batch, key): value})


def route_to(batch: Any, key: Key) -> Route:
    """Give the steps that ``key`` stands for. In a list of records, one that has the entry is enough."""
    step, rest = _first_step(batch, key)
    if step is None:
        for record in batch[:-1]:
            with suppress(MissingKeyError):
                return EACH, *route_to(record, key)
        return EACH, *(route_to(batch[-1], key) if batch else [key])
    if isinstance(batch, tuple | list):
        step = int(step) % len(batch)
    return (step,) if rest is None else (step, *route_to(_entry(batch, step), rest))


def get(batch: Any, route: Route) -> Any:
    """Give the entry at the end of ``route``, with None for what is not there."""
    if not route:
        return batch
    if route[0] is EACH:
        return [get(record, route[1:]) for record in batch] if isinstance(batch, tuple | list) else None
    return get(entries[route[0]], route[1:]) if route[0] in (entries := children(batch)) else None


def put(batch: Any, entries: Mapping[Route, Any]) -> Any:
    """Replace several entries. Where a route passes ``EACH``, its value has a part, or None, for each."""
    if () in entries:
        return entries[()]
    below: dict[Any, dict[Route, Any]] = defaultdict(dict)
    for route, value in entries.items():
        if route[0] is not EACH:
            below[route[0]][route[1:]] = value
            continue
        for index, part in zip(range(len(batch)), value, strict=True):
            if part is not None:
                below[index][route[1:]] = part
    return _with(batch, {step: put(_entry(batch, step), inner) for step, inner in below.items()})


def children(holder: Any) -> Mapping[Any, Any]:
    """Give what ``holder`` holds, by the step that leads to it."""
    if isinstance(holder, Mapping):
        return holder
    if isinstance(holder, tuple | list):
        return dict(enumerate(holder))
    if dataclasses.is_dataclass(holder):
        return {field.name: getattr(holder, field.name, None) for field in dataclasses.fields(holder)}
    return {}


def spell(route: Route) -> str:
    """Give a key for ``route``."""
    return ".".join(str(step) for step in route if step is not EACH)


@contextmanager
def naming(argument: str, key: Key) -> Iterator[None]:
    """Say in an error which of the callback's arguments led to it."""
    prefix = f"GPUAugmentation({argument}={key!r})"
    try:
        yield
    except MissingKeyError as error:
        raise ValueError(f"{prefix}: {error}. Set {argument} to an entry of the batch.") from None
    except (TypeError, ValueError) as error:
        error.args = (f"{prefix}: {error}",)
        raise


def _with(holder: Any, entries: dict[Any, Any]) -> Any:
    if isinstance(holder, defaultdict | UserDict):  # these hold more than their items
        holder = copy.copy(holder)
        holder.update(entries)
        return holder
    if isinstance(holder, Mapping):
        return type(holder)({**holder, **entries})  # type: ignore[call-arg]
    if isinstance(holder, tuple | list):
        return getattr(holder, "_make", type(holder))([entries.get(*own) for own in enumerate(holder)])
    holder = copy.copy(holder)  # dataclasses.replace would run __post_init__ a second time
    for name, value in entries.items():
        object.__setattr__(holder, name, value)
    return holder


def _entry(holder: Any, step: Any) -> Any:
    return holder[step] if isinstance(holder, Mapping | tuple | list) else getattr(holder, step)


def _first_step(holder: Any, key: Key) -> tuple[Key | None, str | None]:
    """Split ``key`` into a step that ``holder`` has and the rest. No step means every record in it."""
    head, dot, tail = str(key).partition(".")
    rest = tail if dot else None
    position = int(head) if head.removeprefix("-").isdecimal() else None

    if isinstance(holder, Mapping):
        for step, remainder in ((key, None), (head, rest), (position, rest)):
            if step is not None and step in holder:
                return step, remainder
        offer = f"has the keys {list(holder)}"
    elif isinstance(holder, tuple | list):
        names = getattr(holder, "_fields", ())
        if head in names:
            return names.index(head), rest
        if position is not None and -len(holder) <= position < len(holder):
            return position, rest
        if position is None and not names and all(map(_is_record, holder)):
            return None, None
        offer = f"has the fields {list(names)}" if names else f"has {len(holder)} entries, counted from 0"
    elif dataclasses.is_dataclass(holder):
        names = [field.name for field in dataclasses.fields(holder)]
        if head in names:
            return head, rest
        offer = f"has the fields {names}"
    else:
        offer = "is no tuple, list, mapping or dataclass"
    missing = head if position is None else position
    raise MissingKeyError(f"there is no {missing!r} in a {type(holder).__name__} that {offer}")


def _is_record(entry: Any) -> bool:
    return isinstance(entry, Mapping) or dataclasses.is_dataclass(entry) or hasattr(entry, "_fields")
