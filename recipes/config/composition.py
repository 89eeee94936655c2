"""Hydra's composition of the config groups, with its refusals put in the user's terms.

Composing is slow, and only the choice of options needs it. So each choice is composed once, and the
overrides that set values are applied to a copy.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fulgurite._compat.hydra import apply_overrides, initialized

from .. import registry
from ..errors import UserError, did_you_mean
from ..settings import Component, types_of
from .keys import is_within, key_of, marked, own_keys, section_of
from .overrides import CONFIG_DIR, SEARCH_PATH, expand_home, quote
from .targets import TARGET, is_subclass, own_targets

PLAIN_KEY = re.compile(r"[^\W_]\w*(\.[^\W_]\w*)*")  # Hydra's instructions start with an underscore
_WORDS_FOR_NONE = ("off", "false", "no", "null")


@dataclass(frozen=True)
class Defaults:
    """What the chosen options give, before any value is overridden. Shared between jobs: do not change it.

    Attributes:
        tree: The settings, unresolved.
        choices: The option taken from each of the recipes' groups.
        selections: The overrides that chose config files, those of a user's own groups among them.
    """

    tree: dict[str, Any]
    choices: dict[str, str]
    selections: tuple[str, ...]

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """The settings under dotted keys."""
        return flatten(self.tree)

    @property
    def users_own(self) -> list[str]:
        """The selections of a user's search path, and of the groups that only it has."""
        return [each for each in self.selections if key_of(each) not in groups()]

    @property
    def options(self) -> list[str]:
        """The selections that give the same choices, without the user's own groups."""
        search_path = [each for each in self.selections if key_of(each) == SEARCH_PATH]
        return [*search_path, *(f"{group}={name}" for group, name in self.choices.items())]


@functools.cache
def groups() -> dict[str, list[str]]:
    """The options of each config group."""
    found: dict[str, list[str]] = {}
    for folder in (CONFIG_DIR, *(Path(str(files(package))) for package in _other_packages())):
        for file in sorted(folder.glob("*/*.yaml")):
            found.setdefault(file.parent.name, []).append(file.stem)
    return found


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """``{"a": {"b": 1}}`` gives ``{"a.b": 1}``."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def defaults_of(overrides: Sequence[str]) -> Defaults:
    """Compose the options that the overrides choose, and none of the values that they set."""
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2]
        if key in groups() and key != "callbacks" and value.startswith("["):
            raise UserError(f"{key} takes one option. To run several, write: -m {key}={value.strip('[]')}")
    if SEARCH_PATH not in map(key_of, overrides):
        return _composed_once(tuple(each for each in overrides if _group_of(each) in groups()))
    # A user's files can change, and only Hydra knows which names are groups of theirs.
    return _composed(
        tuple(each for each in overrides if key_of(each) == SEARCH_PATH or "." not in _group_of(each))
    )


@functools.cache
def _composed_once(selections: tuple[str, ...]) -> Defaults:
    return _composed(selections)


def _composed(overrides: tuple[str, ...]) -> Defaults:
    with _explained(lambda: _unknown_option(overrides)), initialized(CONFIG_DIR):
        composed = hydra.compose("config", with_search_path(overrides), return_hydra_config=True)
    taken = composed.hydra.runtime.choices
    selections = tuple(each for each in overrides if key_of(each) in (*taken, *groups(), SEARCH_PATH))
    if selections != overrides:
        return _composed(selections)
    job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    tree: Any = OmegaConf.to_container(job)
    choices = {group: taken[group] for group in groups() if taken.get(group) and group != "callbacks"}
    if callbacks := [name for name in tree["callbacks"] if name in groups()["callbacks"]]:
        choices["callbacks"] = f"[{','.join(callbacks)}]"  # each option holds one key, of its own name
    return Defaults(tree, choices, selections)


def compose(overrides: Sequence[str], defaults: Defaults) -> DictConfig:
    """Apply the overrides that set values to a copy of the defaults."""
    config = OmegaConf.create(defaults.tree, flags={"struct": True})
    values = [override for override in overrides if override not in defaults.selections]
    own = _open_own_sections(config, overrides, defaults)
    values = [f"++{each.lstrip('+')}" if is_within(key_of(each), own) else each for each in values]
    with _explained(lambda: _unknown_key(values, defaults)):
        apply_overrides(config, values)
    _refuse_ignored(overrides, defaults)
    return config


def values_of(overrides: Sequence[str], paths: Sequence[str]) -> dict[str, Any]:
    """The resolved values of a few overrides, without any config file."""
    config = OmegaConf.create()
    with _explained(lambda: None):
        apply_overrides(config, [f"++{override.lstrip('+')}" for override in overrides])
    return resolved(config, paths)


def resolved(config: DictConfig, paths: Sequence[str] | None = None) -> dict[str, Any]:
    """Plain dicts, with paths made absolute so that a checkpoint finds its data from any folder."""
    if not OmegaConf.is_dict(config.get("data", config)):
        raise UserError(f"data={config.data} is not a setting. Did you mean data.root={config.data}?")
    if paths is None:
        paths = [key for key, is_path in marked(registry.recipe(config.recipe), "path").items() if is_path]
    try:
        for key in paths:
            if path := OmegaConf.select(config, key):
                OmegaConf.update(config, key, str(expand_home(str(path)).absolute()))
            elif path == "":
                raise UserError(f"{key}= is empty. Give a path, or leave the key out.")
        plain: Any = OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    return plain


def with_search_path(overrides: Sequence[str]) -> list[str]:
    """Bring the groups of other packages' recipes within reach."""
    if not _other_packages():
        return list(overrides)
    typed = [override for override in overrides if key_of(override) == SEARCH_PATH]
    theirs: Any = OverridesParser.create().parse_override(typed[-1]).value() if typed else []
    folders = [*theirs, *(f"pkg://{package}" for package in _other_packages())]
    search_path = f"{SEARCH_PATH}=[{','.join(map(quote, folders))}]"
    return [*(override for override in overrides if override not in typed), search_path]


def _other_packages() -> list[str]:
    return sorted({spec.configs for spec in registry.recipes().values()} - {"fulgurite.configs"})


def _group_of(override: str) -> str:
    return key_of(override).partition("@")[0]


def _open_own_sections(config: DictConfig, overrides: Sequence[str], defaults: Defaults) -> list[str]:
    """Give the sections with a typed ``_target_``, after emptying those that are marked to start afresh.

    An option that is typed too keeps its keys, and so does one whose class the user's derives from.
    """
    typed = {key_of(override): override.partition("=")[2].strip("'\"") for override in overrides}
    own = {
        section: target
        for section, target in own_targets(typed, {}).items()
        if isinstance(defaults.tree.get(section_of(section)), dict)
    }
    kept_keys = marked(registry.recipe(defaults.tree["recipe"]), "own_class_keeps") if own else {}
    for section in own.keys() & kept_keys.keys() - typed.keys():
        if not is_subclass(own[section], defaults.values.get(section + TARGET)):
            config[section] = {
                key: x for key, x in defaults.tree[section].items() if key in kept_keys[section]
            }
    return list(own)


@contextmanager
def _explained(explain: Callable[[], str | None]) -> Iterator[None]:
    """Hydra's refusal as a ``UserError``: in the words of ``explain``, if that has any."""
    try:
        yield
    except (HydraException, MissingConfigException, OmegaConfBaseException, ValueError) as error:
        raise UserError(explain() or "\n".join(str(error).strip().splitlines()[:2])) from error


def _refuse_ignored(overrides: Sequence[str], defaults: Defaults) -> None:
    """Refuse what Hydra accepts and no recipe would act on. Components check the keys added within them."""
    for override in overrides:
        key = key_of(override)
        is_interpolated = any(f"${{{key}}}" in other for other in overrides)
        if not override.startswith("+") or override in defaults.selections or is_interpolated:
            continue
        types = types_of(registry.recipe(defaults.tree.get("recipe")).settings)
        is_closed = types.get(section_of(key), Component) != Component
        if section_of(key) not in defaults.tree or (is_closed and key not in defaults.values):
            hint = did_you_mean(key, filter(PLAIN_KEY.fullmatch, defaults.values))
            raise UserError(f"{key} is not a setting, so nothing would read {override}.{hint}")


def _unknown_option(selections: Sequence[str]) -> str | None:
    for override in selections:
        group, _, value = override.partition("=")
        for name in map(str.strip, value.strip("[]").split(",")) if group in groups() else ():
            if name not in (options := groups()[group]):
                hint = did_you_mean("none" if name.lower() in _WORDS_FOR_NONE else name, options)
                return f"{group}={name} is not known.{hint}\nChoose from {', '.join(options)}."
    recipes = [override for override in selections if key_of(override) == "recipe"]
    if recipes and recipes != list(selections):
        used = defaults_of(recipes).choices
        for group in map(key_of, selections):
            if group in groups() and group not in (*used, "preset", "callbacks"):
                return f"{recipes[-1]} has no {group} group. Its groups are {', '.join(used)}."
    unsure = [each for each in selections if each[0] != "+" and key_of(each) not in (*groups(), SEARCH_PATH)]
    sure = [each for each in selections if each not in unsure]
    return _unknown_key(unsure, defaults_of(sure)) if unsure else None


def _unknown_key(overrides: Sequence[str], defaults: Defaults) -> str | None:
    """Find the misspelt key, of which Hydra only says to add a plus."""
    for key in (key_of(override) for override in overrides if not override.startswith("+")):
        if key not in defaults.values:
            return f"{key} is not a setting.{_hint(key, defaults)}\n--cfg job lists the settings."
    return None


def _hint(key: str, defaults: Defaults) -> str:
    """Where the key comes from, or else the nearest one that there is."""
    section, name, *_ = [*key.split("."), ""]
    owners = sorted(each for each, spec in registry.recipes().items() if section in types_of(spec.settings))
    if owners and section not in defaults.tree:
        return f" It comes with recipe={' and '.join(owners)}."
    if key in ("backbone.name", "backbone.pretrained"):
        return " It comes with backbone=timm and backbone=pretrained."
    if key == "backbone.precision":
        return " It comes with backbone=iresnet18 to iresnet200."
    nearest = did_you_mean(key, [*filter(PLAIN_KEY.fullmatch, defaults.values), *groups(), *own_keys()])
    if section == "callbacks" and name not in defaults.tree[section]:
        is_option = name in groups()[section]
        return nearest + (
            f" It comes with callbacks={name}." if is_option else f" For your own, write +{key}=…"
        )
    if section in ("trainer", "optimizer", "logger", "callbacks"):
        return f"{nearest} For a further argument of its class, write +{key}=…"
    return nearest
