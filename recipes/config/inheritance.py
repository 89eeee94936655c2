"""The settings that a job takes over from a checkpoint."""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf, open_dict

from .. import registry
from ..errors import UserError
from ..spec import RecipeSpec
from .composition import PLAIN_KEY, Defaults, compose, defaults_of, flatten, groups, resolved
from .keys import is_within, key_of, mark, marked, readers_of, section_of
from .targets import OWN_CLASS, TARGET

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint

_OPTIONS = re.compile(r"[\w-]+|\[[\w,-]+\]")  # one name, or a list of them


def inherit(
    command: str, overrides: Sequence[str], checkpoint: "Checkpoint"
) -> tuple[dict[str, Any], Defaults]:
    """Lay the checkpoint's values over its groups' defaults, except where the overrides say otherwise.

    Returns:
        The resolved settings, and the defaults of the options that they rest on.
    """
    typed, spec = [key_of(override) for override in overrides], registry.recipe(checkpoint.recipe)
    choices, values, own = _saved_settings(checkpoint, typed)
    _refuse_unsuited(command, overrides, checkpoint)
    forgotten = _forgotten(command, spec, typed, own)
    choices = {group: name for group, name in choices.items() if group not in forgotten}
    before, after = _old_and_new_defaults(overrides, choices, spec)
    if after.tree.get("recipe") != checkpoint.recipe:
        raise _of_another_recipe(checkpoint, after.tree.get("recipe"))
    composed = compose(overrides, after)
    for group, option in spec.implied_options.items():
        other = key_of(option)
        if (taken := f"{other}={after.choices[other]}") != option and group in map(section_of, typed):
            raise UserError(f"{checkpoint.path} was trained with {taken}, which has no {group} to set.")

    unbuilt = []  # sections of the user's own class, which this command does without
    for section in _not_given_again(own, typed, before, after):
        if not is_within(section, forgotten) and command in (readers_of(section + TARGET, spec) or ()):
            raise _needs_own_class(checkpoint, section)
        unbuilt.append(section)
    values = {key: value for key, value in marked(spec, "formerly").items() if key in before.values} | values
    untouched = [*forgotten, *unbuilt, *(key for key in typed if key not in groups())]
    with open_dict(composed):
        for key, value in values.items():
            if _stands(key, before, after) and not is_within(key, untouched):
                OmegaConf.update(composed, key, value, merge=False)
        for key in forgotten:
            if key in after.values and key not in typed:  # a preset's value is of the run's data too
                OmegaConf.update(composed, key, None)
    config = resolved(composed)
    if checkpoint.is_bare and config["trainer"]["precision"] is None:
        config["trainer"]["precision"] = "32-true"  # as its own tools measure it
    for key, value in flatten(config).items():
        if mark(spec, key, "fixed") and value != values.get(key, value):
            raise UserError(f"{checkpoint.path} was trained with {key}={values[key]}, which cannot change.")
    return config, after


def with_pretrained_backbone(
    overrides: Sequence[str], source: "Checkpoint"
) -> tuple[dict[str, Any], Defaults]:
    """Take the backbone and its kind of input from a file of starting weights, unless they are typed."""
    typed = [key_of(override) for override in overrides]
    choices, values, own = _saved_settings(source, typed)
    held = [f"backbone={choices['backbone']}"] if "backbone" in choices else []
    defaults = defaults_of(overrides if "backbone" in typed else [*overrides, *held])
    is_same_class = "backbone" in own and f"backbone{TARGET}" in typed
    if "backbone" in own and not is_same_class and "backbone" not in typed:
        raise _needs_own_class(source, "backbone")
    composed, spec = compose(overrides, defaults), registry.recipe(defaults.tree["recipe"])
    known = flatten(resolved(composed))
    if source.recipe != spec.name:  # a classifier's is of other images
        values.pop("data.fit", None)
    with open_dict(composed):
        for key, value in values.items():
            # fp8 is for that run's device. Any other precision of a user's class is an argument of its own.
            is_fp8 = (key, value) == ("backbone.precision", "fp8")
            is_own_argument = is_same_class and section_of(key) == "backbone" and not is_fp8
            if (is_own_argument or (key in known and mark(spec, key, "with_weights"))) and key not in typed:
                OmegaConf.update(composed, key, value, merge=False)
    return resolved(composed), defaults


def is_saved(key: str, spec: RecipeSpec) -> bool:
    """Whether a checkpoint carries the key."""
    is_a_key = PLAIN_KEY.fullmatch(str(key)) is not None and section_of(key) != "hydra"
    return is_a_key and mark(spec, key, "saved", True)


def is_plain(value: object) -> bool:
    """Whether Hydra takes the value as it is, with nothing to call or interpolate."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    if isinstance(value, str):
        return "${" not in value
    return value is None or isinstance(value, int | float)


def _saved_settings(
    checkpoint: "Checkpoint", typed: Sequence[str]
) -> tuple[dict[str, str], dict[str, Any], list[str]]:
    """The checkpoint's choices, its values, and the sections that had a class of the user's own."""
    choices, values, spec = checkpoint.choices, checkpoint.values, registry.recipe(checkpoint.recipe)
    named = all(group in groups() and _OPTIONS.fullmatch(str(name)) for group, name in choices.items())
    if not named or not all(is_saved(key, spec) and is_plain(value) for key, value in values.items()):
        raise UserError(f"{checkpoint.path} holds settings that are not plain values, so it was not loaded.")
    is_known = checkpoint.network is not None or {"backbone", f"backbone{TARGET}"} & {*choices, *typed}
    if checkpoint.is_bare and not is_known:
        raise UserError(
            f"{checkpoint.path} was not written by `fulgurite train`, and is of no family that is known "
            "by its keys.\nName its backbone, as in backbone=timm backbone.name=resnet50, or give it as ONNX."
        )
    own = [key.removesuffix(OWN_CLASS) for key in values if key.endswith(OWN_CLASS)]
    return choices, {key: value for key, value in values.items() if not key.endswith(OWN_CLASS)}, own


def _refuse_unsuited(command: str, overrides: Sequence[str], checkpoint: "Checkpoint") -> None:
    weights_keys = marked(registry.recipe(checkpoint.recipe), "gives_weights")
    if command == "train" and checkpoint.is_bare:
        start = "".join(f"{override} {key}={checkpoint.path} " for key, override in weights_keys.items())
        raise UserError(
            f"{checkpoint.path} holds only a backbone's weights, and no run to resume. Start from them:\n"
            f"fulgurite train {start}data.root=PATH"
        )
    if command == "train" and checkpoint.step is None:
        raise UserError(
            f"{checkpoint.path} lacks the optimizer's state or the run's position, so it cannot be resumed.\n"
            "Give a checkpoint as `fulgurite train` wrote it."
        )
    if naming := [override for override in overrides if key_of(override) in ("recipe", "preset")]:
        try:
            asked = defaults_of(naming).tree.get("recipe")
        except UserError:  # a preset that composes only on top of a recipe, or with a user's search path
            asked = None
        if asked not in (None, checkpoint.recipe):
            raise _of_another_recipe(checkpoint, asked)
    for key in weights_keys.keys() & map(key_of, overrides):
        raise UserError(f"{key}= starts a new run. This command takes those of {checkpoint.path}.")


def _forgotten(command: str, spec: RecipeSpec, typed: Sequence[str], own: Collection[str]) -> list[str]:
    """The run's keys and sections that do not describe this machine, or the data that is typed."""
    if command == "train":
        return []
    forgotten = [
        *marked(spec, "resume_only"),
        *(spec.commands[command].forgets if command in spec.commands else ()),
    ]
    replacing = [
        name for key in marked(spec, "replaces_root") if key not in own for name in (key, key + TARGET)
    ]
    if any(key in typed for key in ("data.root", *replacing)):  # so the run's data need not be at hand
        forgotten += ["data.root", *marked(spec, "with_root")]
    return forgotten


def _old_and_new_defaults(
    overrides: Sequence[str], choices: dict[str, str], spec: RecipeSpec
) -> tuple[Defaults, Defaults]:
    """Those of the checkpoint's options, and those of the options that the overrides put in their place."""
    typed, kept = set(map(key_of, overrides)), set(choices)
    if "preset" in typed and f"preset={choices.get('preset')}" not in overrides:  # it brings its own choices
        kept &= {"recipe", *marked(spec, "resume_only")}
    old = [f"{group}={name}" for group, name in choices.items()]
    after = defaults_of([*(each for each in old if key_of(each) in kept - typed), *overrides])
    return defaults_of([*old, *after.users_own]), after


def _stands(key: str, before: Defaults, after: Defaults) -> bool:
    """Whether a saved value outlasts the change of options."""
    if key in before.values:  # a new option wins only where it differs: trainer=cpu keeps max_epochs
        return key in after.values and after.values[key] == before.values[key]
    # It was added with a plus, for the old option alone. wandb's can name a host or a program to start.
    group = section_of(key)
    return group != "logger" and after.choices.get(group) == before.choices.get(group)


def _not_given_again(
    own: Sequence[str], typed: Sequence[str], before: Defaults, after: Defaults
) -> list[str]:
    """The sections for which the command has neither a class nor another option."""
    options = defaults_of(after.options).values if after.users_own and own else after.values
    return [
        section
        for section in own
        if section + TARGET not in typed
        and after.values.get(section + TARGET) == options.get(section + TARGET)  # nor in a user's own file
        and after.choices.get(section_of(section)) == before.choices.get(section_of(section))
    ]


def _needs_own_class(checkpoint: "Checkpoint", section: str) -> UserError:
    return UserError(
        f"{checkpoint.path} was trained with your own {section} class, and a checkpoint names no code.\n"
        f"Give it again: {section}{TARGET}=MODULE.CLASS"
    )


def _of_another_recipe(checkpoint: "Checkpoint", asked: str | None) -> UserError:
    return UserError(
        f"{checkpoint.path} was trained with recipe={checkpoint.recipe}, not {asked}.\n"
        f"Leave recipe= out, and any preset of {asked}, or give a checkpoint of that recipe."
    )
