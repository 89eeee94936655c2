"""Reading and replacing one entry of a batch, whatever holds it, without changing the original.

A key is a position, a name, or a dotted path of them. A name applied to a list of per-image records
reaches into each, so ``"1.boxes"`` reads torchvision's ``(images, targets)`` as a list of tensors.
"""

import copy
import dataclasses
from collections import UserDict, defaultdict
from collections.abc import Mapping
from typing import Any

Key = int | str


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
    step, rest = _first_step(batch, key)
    if step is None:
        return type(batch)(replace(record, key, part) for record, part in zip(batch, value, strict=True))
    if rest is not None:
        value = replace(_entry(batch, step), rest, value)

    if isinstance(batch, defaultdict | UserDict):  # these hold more than their items
        batch = copy.copy(batch)
        batch[step] = value
        return batch
    if isinstance(batch, Mapping):
        return type(batch)({**batch, step: value})  # type: ignore[call-arg]
    if isinstance(batch, tuple | list):
        entries = list(batch)
        entries[int(step)] = value
        return getattr(batch, "_make", type(batch))(entries)
    batch = copy.copy(batch)  # dataclasses.replace would run __post_init__ a second time
    object.__setattr__(batch, str(step), value)
    return batch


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
