"""Compose a job's settings from the config groups, a checkpoint and the overrides, in rising priority."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from .composition import (
    choices_of,
    compose,
    did_you_mean,
    flatten,
    groups,
    refuse_ignored,
    resolved,
    selections_in,
)
from .inheritance import inherit, is_plain, is_saved, with_pretrained_backbone
from .keys import refuse_foreign, refuse_unread
from .overrides import OWN_KEYS, OWN_PATH_KEYS, key_of, our_configs

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint

__all__ = ["Plan", "did_you_mean", "flatten", "groups", "plan"]

_SOURCE_KEY = {"train": "resume", "eval": "checkpoint", "predict": "checkpoint", "export": "checkpoint"}
_IMPLIED_RECIPE = {"propose": "wsddn", "pack": "face"}
_NEEDED = {  # one of these keys
    "propose": {"data.root": "data.root=PATH: a folder of photos, or a data set"},
    "pack": {"data.root": "data.root=PATH (identity folders or a list)", "data.pairs": "data.pairs=PATH"},
}


@dataclass(frozen=True)
class Plan:
    """Everything that one job is asked to do.

    Attributes:
        command: Its name on the command line.
        config: The resolved settings as plain dicts. No ``_target_`` in them comes from a checkpoint.
        choices: The option taken from each group.
        checkpoint: What is resumed, evaluated or predicted with.
        restarts: The folder of a resumed run that had no checkpoint yet.
    """

    command: str
    config: dict[str, Any]
    choices: dict[str, str]
    checkpoint: "Checkpoint | None"
    restarts: Path | None = None

    @cached_property
    def source(self) -> "Checkpoint | None":
        """Where the weights come from: the checkpoint, or the file that ``weights`` names."""
        from ..checkpoints.checkpoint import read_checkpoint

        weights = self.config.get("weights")
        return self.checkpoint or (read_checkpoint(Path(weights)) if weights else None)

    def saved(self) -> dict[str, Any]:
        """The settings as a checkpoint carries them: option names, and plain values under dotted keys."""
        values = {key: value for key, value in flatten(self.config).items() if is_saved(key)}
        return {"choices": self.choices, "values": values}

    def require_complete(self) -> None:
        """Refuse settings that can be shown but not run."""
        for key, value in flatten(self.config).items():
            if value == "???":
                raise UserError(f"This command needs {key}. Add {key}=… to it.")
            if is_saved(key) and not is_plain(value):
                raise UserError(f"{key}={value} cannot be saved: use numbers, lists and text without '${{'.")
        if (threads := self.config["cpu_threads"]) is not None and (type(threads) is not int or threads < 1):
            raise UserError(f"cpu_threads={threads} must be a whole number above 0, or null.")
        minutes = self.config["checkpoint_minutes"]
        if minutes is not None and (type(minutes) not in (int, float) or not minutes >= 0):
            raise UserError(f"checkpoint_minutes={minutes} must be a number from 0 up, or null for no timer.")
        if type(minutes := self.config["ddp_timeout_minutes"]) not in (int, float) or not minutes > 0:
            raise UserError(f"ddp_timeout_minutes={minutes} must be a number above 0.")
        if not isinstance(seed := self.config["seed"], int) or not 0 <= seed < 2**32:
            raise UserError(f"seed={seed} must be a whole number from 0 to {2**32 - 1}.")


def plan(command: str, overrides: Sequence[str]) -> Plan:
    """Work out one job's settings. Nothing is instantiated and nothing is written."""
    refuse_foreign(command, overrides)
    own = [override for override in overrides if override.partition("=")[0] in OWN_KEYS.get(command, ())]
    with our_configs():
        job = _shared_settings(command, [override for override in overrides if override not in own])
        if command in OWN_KEYS:
            job.config.update(resolved(compose(own, command), OWN_PATH_KEYS))
    if (recipe := job.config["recipe"]) == _IMPLIED_RECIPE.get(command, recipe):  # others lack the command
        refuse_unread(command, recipe, overrides)
    return job


def _shared_settings(command: str, overrides: Sequence[str]) -> Plan:
    typed = {key_of(override): override for override in overrides}
    source_key = _SOURCE_KEY.get(command, "")
    if source := source_key in typed and resolved(compose([typed[source_key]]))[source_key]:
        from ..checkpoints.checkpoint import read_checkpoint, read_start

        if command == "train" and (start := read_start(Path(source))):
            return Plan(command, *inherit(command, overrides, start), None, restarts=start.path.parent)
        checkpoint = read_checkpoint(Path(source))
        return Plan(command, *inherit(command, overrides, checkpoint), checkpoint)
    if source_key == "checkpoint":
        raise UserError(f"{command} needs checkpoint=PATH: a run's folder or a .ckpt file.")
    has_data = any(typed.get(key, "=null").partition("=")[2] != "null" for key in _NEEDED.get(command, ()))
    if command in _NEEDED and not has_data:
        raise UserError(f"{command} needs {' or '.join(_NEEDED[command].values())}.")
    if "recipe" not in typed and "preset" not in typed:
        if command not in _IMPLIED_RECIPE:
            other_way = ", or resume=PATH to continue a run" if source_key else ""
            raise UserError(f"{command} needs recipe={'|'.join(groups()['recipe'])}{other_way}.")
        overrides = [f"recipe={_IMPLIED_RECIPE[command]}", *overrides]
    outline = compose([*selections_in(overrides), *filter(None, [typed.get("data.root")])])
    if "preset" not in choices_of(outline) and resolved(outline)["data"]["root"] is None and not has_data:
        overrides = [*overrides, f"preset={outline.recipe}_demo"]
    if "loss" in outline and "loss" not in typed and any(key.split(".")[0] == "margin" for key in typed):
        overrides = [*overrides, "loss=margin"]  # no other loss would use it
    composed = compose(overrides)
    refuse_ignored(overrides, composed)
    if command == "train" and composed.get("weights"):
        composed = with_pretrained_backbone(overrides, composed)
    return Plan(command, resolved(composed), choices_of(composed), None)
