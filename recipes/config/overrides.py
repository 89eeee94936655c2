"""Turn what the user typed into Hydra overrides, one list for each job."""

import itertools
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from fulgurite._compat.hydra import initialized

from ..errors import UserError
from .keys import key_of, own_keys, path_keys

CONFIG_DIR = Path(str(files("fulgurite.configs")))
SEARCH_PATH = "hydra.searchpath"


def expand_home(path: str) -> Path:
    """As a shell does it: ``~name`` stays as it is if there is no such user, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def quote(text: str) -> str:
    """Spell any text as a Hydra string."""
    return QuotedString(text, Quote.single).with_quotes()


def expand(arguments: Sequence[str], *, multirun: bool) -> list[list[str]]:
    """Give each job's overrides: one job, or with ``multirun`` every combination of the swept values."""
    with initialized(CONFIG_DIR) as loader:
        parser = OverridesParser.create(loader)
        variants = [_variants(argument, parser, multirun) for argument in arguments]
    return [list(job) for job in itertools.product(*variants)]


def _variants(argument: str, parser: OverridesParser, multirun: bool) -> list[str]:
    key, equals, value = argument.partition("=")
    if argument.startswith("~"):
        raise UserError(f"{argument} would remove a setting. Give {key_of(key)} another value instead.")
    if argument.startswith("-") or not equals:
        raise UserError(f"{argument!r} is not a setting. Write KEY=VALUE, in quotes if it has a space.")
    if key_of(key).startswith("hydra.") and key_of(key) != SEARCH_PATH:
        raise UserError(f"{key} has no effect here. To choose where a run goes, set output_dir=PATH.")
    is_path = key_of(key) in path_keys() or own_keys().get(key, {}).get("path")
    if is_path and value != "null" and not value.startswith(("'", '"')):
        # Hydra's grammar gives meaning to commas, brackets and digits, and refuses letters beyond ASCII.
        several = multirun and key_of(key) != "output_dir" and not expand_home(value).exists()
        return [f"{key}={quote(path)}" for path in (value.split(",") if several else [value])]
    try:
        override = parser.parse_overrides([argument])[0]
        if not override.is_sweep_override():
            return [argument]
        if multirun:
            return [f"{key}={choice}" for choice in override.sweep_string_iterator()]
    except HydraException as error:
        if not value.isascii() and not value.startswith(("[", "{", "'", '"')):
            return [f"{key}={quote(value)}"]
        raise UserError(
            f"Cannot read {argument!r}: {str(error).splitlines()[0]}\n"
            f"Write a list as KEY=[1,2], and text with special characters as \"KEY='text'\"."
        ) from error
    raise UserError(f"{argument} gives several values. Add -m to run each, or write a list: {key}=[{value}]")
