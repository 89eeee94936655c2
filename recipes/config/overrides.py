"""Turn what the user typed into Hydra overrides."""

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from ..errors import UserError
from ..spec import RecipeSpec
from .keys import is_taken_as_typed, is_within, key_of, own_keys, possible_specs

CONFIG_DIR = Path(str(files("fulgurite.configs")))
SEARCH_PATH = "hydra.searchpath"
_OF_THE_SWEEP = ("hydra.launcher", "hydra.sweeper")


def expand_home(path: str) -> Path:
    """As a shell does it: ``~name`` stays as it is if there is no such user, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def quote(text: str) -> str:
    """Spell any text as a Hydra string."""
    return QuotedString(text, Quote.single).with_quotes()


def parse(arguments: Sequence[str], *, multirun: bool = False) -> list[str]:
    """Spell each argument in Hydra's grammar, or refuse it. Only ``multirun`` allows several values."""
    parser, specs = OverridesParser.create(), possible_specs(arguments)
    return [_override(argument, parser, specs, multirun) for argument in arguments]


def is_of_the_sweep(override: str) -> bool:
    """Whether it chooses or sets up Hydra's launcher or sweeper."""
    return is_within(key_of(override).replace("/", "."), _OF_THE_SWEEP)


def _override(argument: str, parser: OverridesParser, specs: Sequence[RecipeSpec], multirun: bool) -> str:
    key, equals, value = argument.partition("=")
    if argument.startswith("~"):
        raise UserError(f"{argument} would remove a setting. Give {key_of(key)} another value instead.")
    if argument.startswith("-") or not equals:
        raise UserError(f"{argument!r} is not a setting. Write KEY=VALUE, in quotes if it has a space.")
    if is_of_the_sweep(key) and not multirun:
        raise UserError(f"{key} is for sweeps, and would be ignored here. Add -m, even for a single job.")
    if (
        key_of(key).startswith(("hydra.", "hydra/"))
        and key_of(key) != SEARCH_PATH
        and not is_of_the_sweep(key)
    ):
        raise UserError(f"{key} has no effect here. To choose where a run goes, set output_dir=PATH.")
    is_users = key.startswith("+") and key_of(key) in own_keys()  # with a plus, it is not the command's
    is_plain = value != "null" and not value.startswith(("'", '"'))
    if is_taken_as_typed(key_of(key), specs) and not is_users and is_plain:
        # Hydra's grammar gives meaning to commas, brackets and digits, and refuses letters beyond ASCII.
        several = multirun and key_of(key) != "output_dir" and not expand_home(value).exists()
        return f"{key}={','.join(map(quote, value.split(',') if several else [value]))}"
    try:
        is_swept = parser.parse_overrides([argument])[0].is_sweep_override()
    except HydraException as error:
        if not value.isascii() and not value.startswith(("[", "{", "'", '"')):
            return f"{key}={quote(value)}"
        raise UserError(
            f"Cannot read {argument!r}: {str(error).splitlines()[0]}\n"
            f"Write a list as KEY=[1,2], and text with special characters as \"KEY='text'\"."
        ) from error
    if is_swept and key_of(key).startswith("hydra"):
        raise UserError(f"{key} cannot be swept. Put text with commas in quotes: \"{key}='{value}'\"")
    if is_swept and not multirun:
        raise UserError(
            f"{argument} gives several values. Add -m to run each, or write a list: {key}=[{value}]"
        )
    return argument
