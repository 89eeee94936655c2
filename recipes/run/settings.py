"""Compose a job's settings from the config groups, a checkpoint and the overrides, in rising priority."""

import difflib
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra import compose
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ..errors import UserError
from .overrides import CONFIG_DIR, PATH_KEYS, expand_home, key_of, our_configs

if TYPE_CHECKING:
    from .checkpoint import Checkpoint

_SOURCE_KEY = {"train": "resume", "eval": "checkpoint"}
_NOT_SAVED = ("recipe", "output_dir", "resume", "checkpoint")
_ABOUT_THE_MACHINE = ("trainer", "logger")  # eval takes these from the defaults, not from the training run
_PLAIN_KEY = re.compile(r"[^\W_]\w*(\.[^\W_]\w*)*")  # Hydra's instructions start with an underscore


@dataclass(frozen=True)
class Plan:
    """Everything that one job is asked to do.

    Attributes:
        command: ``"train"``, ``"eval"`` or ``"preview"``.
        config: The resolved settings as plain dicts. No ``_target_`` in them comes from a checkpoint.
        choices: The option taken from each group.
        checkpoint: What is resumed or evaluated.
    """

    command: str
    config: dict[str, Any]
    choices: dict[str, str]
    checkpoint: "Checkpoint | None"

    def saved(self) -> dict[str, Any]:
        """The settings as a checkpoint carries them: option names, and plain values under dotted keys."""
        values = {key: value for key, value in flatten(self.config).items() if _is_saved(key)}
        return {"choices": self.choices, "values": values}

    def require_complete(self) -> None:
        """Refuse settings that can be shown but not run."""
        for key, value in flatten(self.config).items():
            if value == "???":
                raise UserError(f"{key} has no default here. Add {key}=… to the command.")
            if _is_saved(key) and not _is_plain(value):
                raise UserError(f"{key}={value} cannot be saved: use numbers, lists and text without '${{'.")
        if (threads := self.config["cpu_threads"]) is not None and (type(threads) is not int or threads < 1):
            raise UserError(f"cpu_threads={threads} must be a whole number above 0, or null.")
        if not isinstance(seed := self.config["seed"], int) or not 0 <= seed < 2**32:
            raise UserError(f"seed={seed} must be a whole number from 0 to {2**32 - 1}.")


@functools.cache
def groups() -> dict[str, list[str]]:
    """The options of each config group."""
    found: dict[str, list[str]] = {}
    for file in sorted(CONFIG_DIR.glob("*/*.yaml")):
        found.setdefault(file.parent.name, []).append(file.stem)
    return found


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """``{"a": {"b": 1}}`` gives ``{"a.b": 1}``."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, with a leading space; empty if none is near."""
    known = list(known)
    same_ending = [other for other in known if other.rpartition(".")[2] == word.rpartition(".")[2]]
    nearest = same_ending or difflib.get_close_matches(word.lower(), known, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def plan(command: str, overrides: Sequence[str]) -> Plan:
    """Work out one job's settings. Nothing is instantiated and nothing is written."""
    typed = {key_of(override): override for override in overrides}
    source_key = _SOURCE_KEY.get(command, "")
    for other, key in _SOURCE_KEY.items():
        if other != command and key in typed:
            instead = f"{source_key}=PATH" if source_key else "recipe=NAME"
            raise UserError(f"{key}= belongs to {other}. For {command}, write {instead}.")
    with our_configs():
        source = _resolve(_compose([typed[source_key]]))[source_key] if source_key in typed else None
        if source:
            from .checkpoint import read_checkpoint

            checkpoint = read_checkpoint(Path(source))
            return _from_checkpoint(command, overrides, checkpoint)
        if command == "eval":
            raise UserError("eval needs checkpoint=PATH: a run's folder or a .ckpt file.")
        if "recipe" not in typed and "preset" not in typed:
            recipes = "|".join(groups()["recipe"])
            other_way = ", or resume=PATH to continue a run" if source_key else ""
            raise UserError(f"{command} needs recipe={recipes}{other_way}.")
        outline = _compose([*_selections(overrides), *filter(None, [typed.get("data.root")])])
        if "preset" not in _choices(outline) and _resolve(outline)["data"]["root"] is None:
            overrides = [*overrides, f"preset={outline.recipe}_demo"]
        if "loss" in outline and "loss" not in typed and any(key.split(".")[0] == "margin" for key in typed):
            overrides = [*overrides, "loss=margin"]  # no other loss would use it
        composed = _compose(overrides)
        _refuse_ignored(overrides, composed)
        return Plan(command, _resolve(composed), _choices(composed), None)


def _from_checkpoint(command: str, overrides: Sequence[str], checkpoint: "Checkpoint") -> Plan:
    """Lay the checkpoint's values over its groups' defaults, except where the overrides say otherwise."""
    choices, values = dict(checkpoint.choices), dict(checkpoint.values)
    named = all(group in groups() and re.fullmatch(r"[\w-]+", str(name)) for group, name in choices.items())
    if not named or not all(_is_saved(key) and _is_plain(value) for key, value in values.items()):
        raise UserError(f"{checkpoint.path} holds settings that are not plain values, so it was not loaded.")
    if command == "eval":
        choices = {group: name for group, name in choices.items() if group not in _ABOUT_THE_MACHINE}
        values = {key: value for key, value in values.items() if key.split(".")[0] not in _ABOUT_THE_MACHINE}

    typed = [key_of(override) for override in overrides]
    search_path = [override for override in overrides if key_of(override) == "hydra.searchpath"]
    before = _compose([*search_path, *(f"{group}={name}" for group, name in choices.items())])
    if "preset" in typed and f"preset={choices.get('preset')}" not in overrides:  # it brings its own choices
        choices = {group: name for group, name in choices.items() if group in ("recipe", *_ABOUT_THE_MACHINE)}
    inherited = [f"{group}={name}" for group, name in choices.items() if group not in typed]
    after = _compose([*inherited, *_selections(overrides)])
    composed = _compose([*inherited, *overrides])
    _refuse_ignored([*inherited, *overrides], composed)
    if composed.get("recipe") != checkpoint.recipe:
        raise UserError(f"{checkpoint.path} was trained with recipe={checkpoint.recipe}. Leave recipe= out.")
    loss = _choices(composed).get("loss", "margin")
    if loss != "margin" and any(key.split(".")[0] == "margin" for key in typed):
        raise UserError(f"{checkpoint.path} was trained with loss={loss}, which has no margin to set.")

    old, new = _flat_defaults(before), _flat_defaults(after)
    with open_dict(composed):
        for key, value in values.items():
            group = key.split(".")[0]
            if key in old:  # a new option wins only where it differs: trainer=cpu keeps max_epochs
                stands = key in new and new[key] == old[key]
            elif group == "logger":  # wandb's further arguments can name a host or a program to start
                stands = False
            else:  # added with +, for the old option alone
                stands = _choices(after).get(group) == _choices(before).get(group)
            if stands and not any(f"{key}.".startswith(f"{other}.") for other in set(typed) - set(groups())):
                OmegaConf.update(composed, key, value, merge=False)
    config = _resolve(composed)
    if command == "eval" and "data.root" in typed:  # these belonged to the training run's root
        for key in ("val_root", "pairs"):
            if key in config["data"] and f"data.{key}" not in typed:
                config["data"][key] = None
    return Plan(command, config, _choices(composed), checkpoint)


def _is_saved(key: str) -> bool:
    return bool(_PLAIN_KEY.fullmatch(str(key))) and key.split(".")[0] not in (*_NOT_SAVED, "hydra")


def _is_plain(value: object) -> bool:
    """Whether Hydra takes the value as it is, with nothing to call or interpolate."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return "${" not in value
    return value is None or isinstance(value, int | float)


def _selections(overrides: Sequence[str]) -> list[str]:
    """The overrides that choose config files, without those that set values."""
    return [override for override in overrides if key_of(override) in (*groups(), "hydra.searchpath")]


def _choices(composed: DictConfig) -> dict[str, str]:
    taken = composed.hydra.runtime.choices
    return {group: taken[group] for group in groups() if taken.get(group) is not None}


def _job_part(composed: DictConfig, *, resolve: bool) -> Any:
    job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    return OmegaConf.to_container(job, resolve=resolve)


def _flat_defaults(composed: DictConfig) -> dict[str, Any]:
    return flatten(_job_part(composed, resolve=False))


def _resolve(composed: DictConfig) -> dict[str, Any]:
    """Plain dicts, with paths made absolute so that a checkpoint finds its data from any folder."""
    if not OmegaConf.is_dict(composed.get("data", composed)):
        raise UserError(f"data={composed.data} is not a setting. Did you mean data.root={composed.data}?")
    try:
        for key in PATH_KEYS:
            if path := OmegaConf.select(composed, key):
                OmegaConf.update(composed, key, str(expand_home(str(path)).absolute()))
            elif path == "":
                raise UserError(f"{key}= is empty. Give a path, or leave the key out.")
        return _job_part(composed, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _compose(overrides: Sequence[str]) -> DictConfig:
    try:
        return compose("config", list(overrides), return_hydra_config=True)
    except (HydraException, MissingConfigException, OmegaConfBaseException, ValueError) as error:
        raise UserError(_explain(overrides) or "\n".join(str(error).strip().splitlines()[:2])) from error


def _refuse_ignored(overrides: Sequence[str], composed: DictConfig) -> None:
    """Refuse what Hydra accepts and no recipe would act on. Components check the keys added within them."""
    selected = composed.hydra.runtime.choices  # a user's own groups too, such as +experiment=mine
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2]
        if key in groups() and value.startswith("["):
            raise UserError(f"{key} takes one option. To run several, write: -m {key}={value.strip('[]')}")
        interpolated = any(f"${{{key}}}" in other for other in overrides)
        if not override.startswith("+") or key in selected or interpolated:
            continue
        defaults = _compose(
            [other for other in overrides if key_of(other) in (*selected, "hydra.searchpath")]
        )
        if key.split(".")[0] not in defaults:
            hint = did_you_mean(key, filter(_PLAIN_KEY.fullmatch, _flat_defaults(defaults)))
            raise UserError(f"{key} is not a setting, so nothing would read {override}.{hint}")


def _explain(overrides: Sequence[str]) -> str | None:
    """Find the misspelt option or key, of which Hydra only says to add a plus."""
    selections = _selections(overrides)
    for override in selections:
        group, _, name = override.partition("=")
        if group in groups() and name not in (options := groups()[group]):
            hint = did_you_mean(name, options)
            return f"{group}={name} is not known.{hint}\nChoose from {', '.join(options)}."
    if recipes := [override for override in selections if key_of(override) == "recipe"]:
        used = _choices(compose("config", recipes, return_hydra_config=True))
        for group in map(key_of, selections):
            if group in groups() and group not in (*used, "preset"):
                return f"{recipes[-1]} has no {group} group. Its groups are {', '.join(used)}."
    if selections == list(overrides):
        return None
    keys = list(_flat_defaults(_compose(selections)))
    for key in (key_of(override) for override in overrides if not override.startswith("+")):
        if key != "hydra.searchpath" and key not in groups() and key not in keys:
            hint = did_you_mean(key, [*filter(_PLAIN_KEY.fullmatch, keys), *groups()])
            if key in ("backbone.name", "backbone.pretrained"):
                hint = " It comes with backbone=timm and backbone=pretrained."
            elif key.split(".")[0] in ("trainer", "optimizer", "logger"):
                hint += f" For a further argument of its class, write +{key}=…"
            return f"{key} is not a setting.{hint}\n--cfg job lists the settings."
    return None
