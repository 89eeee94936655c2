"""Hydra's composition of the config groups, with its refusals put in the user's terms."""

import functools
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .. import registry
from ..errors import UserError, did_you_mean
from ..settings import Component, types_of
from .keys import key_of, own_keys, path_keys
from .overrides import CONFIG_DIR, expand_home, quote

PLAIN_KEY = re.compile(r"[^\W_]\w*(\.[^\W_]\w*)*")  # Hydra's instructions start with an underscore
_WORDS_FOR_NONE = ("off", "false", "no", "null")


@functools.cache
def groups() -> dict[str, list[str]]:
    """The options of each config group."""
    found: dict[str, list[str]] = {}
    for folder in (CONFIG_DIR, *(Path(str(files(package))) for package in _other_packages())):
        for file in sorted(folder.glob("*/*.yaml")):
            found.setdefault(file.parent.name, []).append(file.stem)
    return found


def _other_packages() -> list[str]:
    """Those that hold the configs of other packages' recipes."""
    return sorted({spec.configs for spec in registry.recipes().values()} - {"fulgurite.configs"})


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """``{"a": {"b": 1}}`` gives ``{"a.b": 1}``."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def selections_in(overrides: Sequence[str]) -> list[str]:
    """The overrides that choose config files, without those that set values."""
    return [override for override in overrides if key_of(override) in (*groups(), "hydra.searchpath")]


def choices_of(composed: DictConfig) -> dict[str, str]:
    taken = composed.hydra.runtime.choices
    return {group: taken[group] for group in groups() if taken.get(group) is not None}


def _job_part(composed: DictConfig, *, resolve: bool) -> Any:
    job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    return OmegaConf.to_container(job, resolve=resolve)


def flat_defaults(composed: DictConfig) -> dict[str, Any]:
    return flatten(_job_part(composed, resolve=False))


def resolved(composed: DictConfig, paths: Sequence[str] | None = None) -> dict[str, Any]:
    """Plain dicts, with paths made absolute so that a checkpoint finds its data from any folder."""
    if not OmegaConf.is_dict(composed.get("data", composed)):
        raise UserError(f"data={composed.data} is not a setting. Did you mean data.root={composed.data}?")
    try:
        for key in path_keys() if paths is None else paths:
            if path := OmegaConf.select(composed, key):
                OmegaConf.update(composed, key, str(expand_home(str(path)).absolute()))
            elif path == "":
                raise UserError(f"{key}= is empty. Give a path, or leave the key out.")
        return _job_part(composed, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def compose(overrides: Sequence[str], name: str | None = "config") -> DictConfig:
    """Compose the overrides over the config of that name, with every recipe's groups in reach."""
    try:
        return hydra.compose(
            name, _with_search_path(overrides) if name else list(overrides), return_hydra_config=True
        )
    except (HydraException, MissingConfigException, OmegaConfBaseException, ValueError) as error:
        raise UserError(_explain(overrides) or "\n".join(str(error).strip().splitlines()[:2])) from error


def _with_search_path(overrides: Sequence[str]) -> list[str]:
    if not _other_packages():
        return list(overrides)
    typed = [override for override in overrides if key_of(override) == "hydra.searchpath"]
    theirs: Any = OverridesParser.create().parse_override(typed[-1]).value() if typed else []
    folders = [*theirs, *(f"pkg://{package}" for package in _other_packages())]
    search_path = f"hydra.searchpath=[{','.join(map(quote, folders))}]"
    return [*(override for override in overrides if override not in typed), search_path]


def refuse_ignored(overrides: Sequence[str], composed: DictConfig) -> None:
    """Refuse what Hydra accepts and no recipe would act on. Components check the keys added within them."""
    selected = composed.hydra.runtime.choices  # a user's own groups too, such as +experiment=mine
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2]
        if key in groups() and value.startswith("["):
            raise UserError(f"{key} takes one option. To run several, write: -m {key}={value.strip('[]')}")
        interpolated = any(f"${{{key}}}" in other for other in overrides)
        if not override.startswith("+") or key in selected or interpolated:
            continue
        defaults = compose([other for other in overrides if key_of(other) in (*selected, "hydra.searchpath")])
        section, types = key.split(".")[0], types_of(registry.recipe(defaults.get("recipe")).settings)
        is_closed = types.get(section, Component) != Component
        if section not in defaults or (is_closed and key not in flat_defaults(defaults)):
            hint = did_you_mean(key, filter(PLAIN_KEY.fullmatch, flat_defaults(defaults)))
            raise UserError(f"{key} is not a setting, so nothing would read {override}.{hint}")


def _explain(overrides: Sequence[str]) -> str | None:
    """Find the misspelt option or key, of which Hydra only says to add a plus."""
    selections = selections_in(overrides)
    for override in selections:
        group, _, name = override.partition("=")
        if group in groups() and name not in (options := groups()[group]):
            hint = did_you_mean("none" if name.lower() in _WORDS_FOR_NONE else name, options)
            return f"{group}={name} is not known.{hint}\nChoose from {', '.join(options)}."
    if recipes := [override for override in selections if key_of(override) == "recipe"]:
        used = choices_of(hydra.compose("config", _with_search_path(recipes), return_hydra_config=True))
        for group in map(key_of, selections):
            if group in groups() and group not in (*used, "preset"):
                return f"{recipes[-1]} has no {group} group. Its groups are {', '.join(used)}."
    if selections == list(overrides):
        return None
    keys = list(flat_defaults(compose(selections)))
    for key in (key_of(override) for override in overrides if not override.startswith("+")):
        if key != "hydra.searchpath" and key not in groups() and key not in keys:
            hint = did_you_mean(key, [*filter(PLAIN_KEY.fullmatch, keys), *groups(), *own_keys()])
            if key in ("backbone.name", "backbone.pretrained"):
                hint = " It comes with backbone=timm and backbone=pretrained."
            elif key.split(".")[0] in ("trainer", "optimizer", "logger"):
                hint += f" For a further argument of its class, write +{key}=…"
            return f"{key} is not a setting.{hint}\n--cfg job lists the settings."
    return None
