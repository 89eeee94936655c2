"""Which of a set's named splits to train on, and which to validate on."""

from collections.abc import Collection
from pathlib import Path

from ...data.tables.split_columns import ROLES, role_of
from ...errors import UserError, did_you_mean, quote_some


def split_called(wanted: str, names: Collection[str], key: str, folder: Path) -> str | None:
    """The split of that name, or else the only one in that role."""
    if (wanted := wanted.lower()) in names:
        return wanted
    found = [name for name in names if wanted in ROLES and role_of(name) == ROLES[wanted]]
    found = [name for name in found if name in ROLES] or found
    if len(found) > 1:
        raise UserError(f"{folder} has several {wanted} splits: {quote_some(found)}. Choose one with {key}.")
    return found[0] if found else None


def choose_splits(
    names: Collection[str], train: str | None, val: str | None, folder: Path
) -> tuple[str | None, str | None]:
    """The splits that ``data.train_split`` and ``data.val_split`` name, and the usual ones for the rest."""

    def named(wanted: str | None, key: str) -> str | None:
        if wanted is None or (not names and wanted in ("train", "val")):  # a preset, on a set in one piece
            return None
        if found := split_called(wanted, names, key, folder):
            return found
        there = f"Its splits are {quote_some(sorted(names, key=len))}" if names else "It has none"
        raise UserError(
            f"{key}={wanted}: {folder} has no such split with annotations.{did_you_mean(wanted, names)}\n"
            f"{there}. Set {key}=null for the usual choice."
        )

    def usual(key: str, *roles: str) -> str | None:
        found = (split_called(role, names, key, folder) for role in roles)
        return next((name for name in found if name and name not in (train, val)), None)

    train, val = named(train, "data.train_split"), named(val, "data.val_split")
    if train is None:
        roles = {role_of(name) for name in ([val] if val else names)}
        order = ["trainval", "train"] if "test" in roles else ["train"] if val else ["train", "trainval"]
        train = usual("data.train_split", *order)
    if val is None:
        val = usual("data.val_split", *(["test"] if role_of(train or "") == "trainval" else ["val", "test"]))
    return train, val
