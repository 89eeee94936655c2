"""The settings that a job takes over from a checkpoint."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf, open_dict

from ..errors import UserError
from .composition import (
    PLAIN_KEY,
    choices_of,
    compose,
    flat_defaults,
    groups,
    refuse_ignored,
    resolved,
    selections_in,
)
from .overrides import key_of

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint

_NOT_SAVED = ("recipe", "output_dir", "resume", "checkpoint")
_ABOUT_THE_MACHINE = ("trainer", "logger")  # only a resumed run takes these from the checkpoint
_ABOUT_THE_ROOT = (
    "val_root",
    "pairs",
    "bins",
    "ijb",
    "query",
    "gallery",
    "images",
    "proposals",
    "train_split",
    "val_split",
    "group_by",
    "limit",
)
_ABOUT_THE_INPUT = (
    "mirror",
    "data.image_size",
    "augment.size",
    "augment.resize",
    "augment.mean",
    "augment.std",
)
_IF_NOT_SAVED = {  # how a run was trained whose checkpoint is older than these keys
    "init": "torch",
    "sum_gradients": False,
    "head.sparse_updates": True,
    "margin.easy_margin": False,
    "schedule.decay_after_warmup": False,
    "data.difficult_tags": True,
    "solver.tag_loss": "sum",
    "solver.refinement_lr_factor": 1.0,
    "solver.bias_lr_factor": 1.0,
    "solver.bias_decay": True,
}


def inherit(
    command: str, overrides: Sequence[str], checkpoint: "Checkpoint"
) -> tuple[dict[str, Any], dict[str, str]]:
    """Lay the checkpoint's values over its groups' defaults, except where the overrides say otherwise.

    Returns:
        The resolved settings, and the option taken from each group.
    """
    typed = [key_of(override) for override in overrides]
    choices, values = _checked_settings(checkpoint, typed)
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
        choices = {group: name for group, name in choices.items() if group not in _ABOUT_THE_MACHINE}
        values = {key: value for key, value in values.items() if key.split(".")[0] not in _ABOUT_THE_MACHINE}

    search_path = [override for override in overrides if key_of(override) == "hydra.searchpath"]
    before = compose([*search_path, *(f"{group}={name}" for group, name in choices.items())])
    if "preset" in typed and f"preset={choices.get('preset')}" not in overrides:  # it brings its own choices
        choices = {group: name for group, name in choices.items() if group in ("recipe", *_ABOUT_THE_MACHINE)}
    inherited = [f"{group}={name}" for group, name in choices.items() if group not in typed]
    after = compose([*inherited, *selections_in(overrides)])
    composed = compose([*inherited, *overrides])
    refuse_ignored([*inherited, *overrides], composed)
    if composed.get("recipe") != checkpoint.recipe:
        raise _of_another_recipe(checkpoint, composed.get("recipe"))
    loss = choices_of(composed).get("loss", "margin")
    if loss != "margin" and any(key.split(".")[0] == "margin" for key in typed):
        raise UserError(f"{checkpoint.path} was trained with loss={loss}, which has no margin to set.")

    old, new = flat_defaults(before), flat_defaults(after)
    values = {key: value for key, value in _IF_NOT_SAVED.items() if key in old} | values
    with open_dict(composed):
        for key, value in values.items():
            group = key.split(".")[0]
            if key in old:  # a new option wins only where it differs: trainer=cpu keeps max_epochs
                stands = key in new and new[key] == old[key]
            elif group == "logger":  # wandb's further arguments can name a host or a program to start
                stands = False
            else:  # added with +, for the old option alone
                stands = choices_of(after).get(group) == choices_of(before).get(group)
            if stands and not any(f"{key}.".startswith(f"{other}.") for other in set(typed) - set(groups())):
                OmegaConf.update(composed, key, value, merge=False)
    config = resolved(composed)
    if checkpoint.is_bare and config["trainer"]["precision"] is None:
        config["trainer"]["precision"] = "32-true"  # as its own tools measure it
    for key in _forgotten(command, typed):
        if key in config["data"] and f"data.{key}" not in typed:
            config["data"][key] = None
    return config, choices_of(composed)


def _recipe_named_by(overrides: Sequence[str]) -> str | None:
    """None for a preset that composes only on top of a recipe, or with a user's search path."""
    try:
        return compose(overrides).get("recipe")
    except UserError:
        return None


def _of_another_recipe(checkpoint: "Checkpoint", asked: str | None) -> UserError:
    return UserError(
        f"{checkpoint.path} was trained with recipe={checkpoint.recipe}, not {asked}.\n"
        f"Leave recipe= out, and any preset of {asked}, or give a checkpoint of that recipe."
    )


def with_pretrained_backbone(overrides: Sequence[str], composed: DictConfig) -> DictConfig:
    """Take the backbone and its kind of input from the file that ``weights`` names, unless they are typed."""
    from ..checkpoints.checkpoint import read_checkpoint

    typed = [key_of(override) for override in overrides]
    choices, values = _checked_settings(read_checkpoint(Path(resolved(composed)["weights"])), typed)
    if "backbone" not in typed:
        composed = compose([*overrides, f"backbone={choices['backbone']}"])
    known = flat_defaults(composed)
    for key, value in values.items():
        if (key.startswith("backbone.") or key in _ABOUT_THE_INPUT) and key in known and key not in typed:
            OmegaConf.update(composed, key, value, merge=False)
    return composed


def _checked_settings(
    checkpoint: "Checkpoint", typed: Sequence[str]
) -> tuple[dict[str, str], dict[str, Any]]:
    choices, values = dict(checkpoint.choices), dict(checkpoint.values)
    named = all(group in groups() and re.fullmatch(r"[\w-]+", str(name)) for group, name in choices.items())
    if not named or not all(is_saved(key) and is_plain(value) for key, value in values.items()):
        raise UserError(f"{checkpoint.path} holds settings that are not plain values, so it was not loaded.")
    if "backbone" not in choices and "backbone" not in typed:
        raise UserError(
            f"{checkpoint.path} was not written by `fulgurite train`, and holds neither an IResNet nor a "
            "MobileFaceNet.\nName any other backbone, as in backbone=timm backbone.name=resnet50."
        )
    return choices, values


def _forgotten(command: str, typed: Sequence[str]) -> Sequence[str]:
    """The run's ``data`` keys that do not describe what this command was given."""
    if command == "predict":
        return ("proposals",)
    if command == "train":
        return ()
    if any(f"data.{key}" in typed for key in ("bins", "ijb", "query", "gallery")):
        return ("root", *_ABOUT_THE_ROOT)  # these stand alone, so the run's data need not be at hand
    return _ABOUT_THE_ROOT if "data.root" in typed else ()


def is_saved(key: str) -> bool:
    return bool(PLAIN_KEY.fullmatch(str(key))) and key.split(".")[0] not in (*_NOT_SAVED, "hydra")


def is_plain(value: object) -> bool:
    """Whether Hydra takes the value as it is, with nothing to call or interpolate."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    if isinstance(value, str):
        return "${" not in value
    return value is None or isinstance(value, int | float)
