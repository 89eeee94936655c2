"""The settings that a job takes over from a checkpoint."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf, open_dict

from .. import registry
from ..errors import UserError
from ..spec import RecipeSpec
from .composition import PLAIN_KEY, compose, defaults_of, flatten, groups, resolved
from .keys import key_of, mark, marked, section_of

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint

_OPTIONS = re.compile(r"[\w-]+|\[[\w,-]+\]")  # one name, or a list of them


def inherit(
    command: str, overrides: Sequence[str], checkpoint: "Checkpoint"
) -> tuple[dict[str, Any], dict[str, str]]:
    """Lay the checkpoint's values over its groups' defaults, except where the overrides say otherwise.

    Returns:
        The resolved settings, and the option taken from each group.
    """
    typed, spec = [key_of(override) for override in overrides], registry.recipe(checkpoint.recipe)
    choices, values = _checked_settings(checkpoint, typed)
    of_the_machine = marked(spec, "resume_only")
    if command == "train" and checkpoint.is_bare:
        raise UserError(
            f"{checkpoint.path} holds only a backbone's weights, and no run to resume. Start from them:\n"
            f"fulgurite train preset=finetune weights={checkpoint.path} data.root=PATH"
        )
    if command == "train" and checkpoint.step is None:
        raise UserError(
            f"{checkpoint.path} lacks the optimizer's state or the run's position, so it cannot be resumed.\n"
            "Give a checkpoint as `fulgurite train` wrote it."
        )
    naming = [override for override in overrides if key_of(override) in ("recipe", "preset")]
    if naming and (asked := _recipe_named_by(naming)) not in (None, checkpoint.recipe):
        raise _of_another_recipe(checkpoint, asked)
    if "weights" in typed:
        raise UserError(f"weights= starts a new run. This command takes those of {checkpoint.path}.")
    if command != "train":
        choices = {group: name for group, name in choices.items() if group not in of_the_machine}
        values = {key: value for key, value in values.items() if section_of(key) not in of_the_machine}

    trained_with = [f"{group}={name}" for group, name in choices.items()]
    if "preset" in typed and f"preset={choices.get('preset')}" not in overrides:  # it brings its own choices
        choices = {group: name for group, name in choices.items() if group in ("recipe", *of_the_machine)}
    inherited = [f"{group}={name}" for group, name in choices.items() if group not in typed]
    after = defaults_of([*inherited, *overrides])
    before = defaults_of(
        [*trained_with, *(each for each in after.selections if key_of(each) not in groups())]
    )
    composed = compose(overrides, after)
    if composed.get("recipe") != checkpoint.recipe:
        raise _of_another_recipe(checkpoint, composed.get("recipe"))
    for group, option in spec.implied_options.items():
        other = key_of(option)
        if (taken := f"{other}={after.choices[other]}") != option and group in map(section_of, typed):
            raise UserError(f"{checkpoint.path} was trained with {taken}, which has no {group} to set.")

    old, new = before.values, after.values
    values = {key: value for key, value in marked(spec, "formerly").items() if key in old} | values
    with open_dict(composed):
        for key, value in values.items():
            group = section_of(key)
            if key in old:  # a new option wins only where it differs: trainer=cpu keeps max_epochs
                stands = key in new and new[key] == old[key]
            elif group == "logger":  # wandb's further arguments can name a host or a program to start
                stands = False
            else:  # added with +, for the old option alone
                stands = after.choices.get(group) == before.choices.get(group)
            if stands and not any(f"{key}.".startswith(f"{other}.") for other in set(typed) - set(groups())):
                OmegaConf.update(composed, key, value, merge=False)
    config = resolved(composed)
    if checkpoint.is_bare and config["trainer"]["precision"] is None:
        config["trainer"]["precision"] = "32-true"  # as its own tools measure it
    for key in _forgotten(command, spec, typed):
        section, name = key.split(".")
        config[section][name] = config[section][name] if key in typed else None
    for key, value in flatten(config).items():
        if mark(spec, key, "fixed") and value != values.get(key, value):
            raise UserError(f"{checkpoint.path} was trained with {key}={values[key]}, which cannot change.")
    return config, dict(after.choices)


def _recipe_named_by(overrides: Sequence[str]) -> str | None:
    """None for a preset that composes only on top of a recipe, or with a user's search path."""
    try:
        return defaults_of(overrides).tree.get("recipe")
    except UserError:
        return None


def _of_another_recipe(checkpoint: "Checkpoint", asked: str | None) -> UserError:
    return UserError(
        f"{checkpoint.path} was trained with recipe={checkpoint.recipe}, not {asked}.\n"
        f"Leave recipe= out, and any preset of {asked}, or give a checkpoint of that recipe."
    )


def with_pretrained_backbone(
    overrides: Sequence[str], weights: Path
) -> tuple[dict[str, Any], dict[str, str]]:
    """Take the backbone and its kind of input from the file that ``weights`` names, unless they are typed."""
    from ..checkpoints.checkpoint import read_checkpoint

    typed = [key_of(override) for override in overrides]
    choices, values = _checked_settings(read_checkpoint(weights), typed)
    defaults = defaults_of(
        overrides if "backbone" in typed else [*overrides, f"backbone={choices['backbone']}"]
    )
    composed, spec = compose(overrides, defaults), registry.recipe(defaults.tree["recipe"])
    for key, value in values.items():
        if mark(spec, key, "with_weights") and key in defaults.values and key not in typed:
            OmegaConf.update(composed, key, value, merge=False)
    return resolved(composed), dict(defaults.choices)


def _checked_settings(
    checkpoint: "Checkpoint", typed: Sequence[str]
) -> tuple[dict[str, str], dict[str, Any]]:
    choices, values, spec = (
        dict(checkpoint.choices),
        dict(checkpoint.values),
        registry.recipe(checkpoint.recipe),
    )
    named = all(group in groups() and _OPTIONS.fullmatch(str(name)) for group, name in choices.items())
    if not named or not all(is_saved(key, spec) and is_plain(value) for key, value in values.items()):
        raise UserError(f"{checkpoint.path} holds settings that are not plain values, so it was not loaded.")
    if checkpoint.is_bare and "backbone" not in choices and "backbone" not in typed:
        raise UserError(
            f"{checkpoint.path} was not written by `fulgurite train`, and holds neither an IResNet nor a "
            "MobileFaceNet.\nName any other backbone, as in backbone=timm backbone.name=resnet50."
        )
    return choices, values


def _forgotten(command: str, spec: RecipeSpec, typed: Sequence[str]) -> list[str]:
    """The run's keys that do not describe what this command was given."""
    if command == "train":
        return []
    forgotten = list(spec.commands[command].forgets) if command in spec.commands else []
    if marked(spec, "replaces_root").keys() & set(typed):  # so the run's data need not be at hand
        return [*forgotten, "data.root", *marked(spec, "with_root")]
    return [*forgotten, *(marked(spec, "with_root") if "data.root" in typed else ())]


def is_saved(key: str, spec: RecipeSpec) -> bool:
    """Whether a checkpoint carries the key."""
    return (
        bool(PLAIN_KEY.fullmatch(str(key))) and section_of(key) != "hydra" and mark(spec, key, "saved", True)
    )


def is_plain(value: object) -> bool:
    """Whether Hydra takes the value as it is, with nothing to call or interpolate."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    if isinstance(value, str):
        return "${" not in value
    return value is None or isinstance(value, int | float)
