"""Compose a job's settings from the config groups, a checkpoint and the overrides, in rising priority."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import registry
from ..errors import UserError
from ..settings import TRAINING, marks_of
from ..spec import RecipeSpec
from .composition import compose, defaults_of, flatten, groups, resolved, values_of
from .inheritance import inherit, is_plain, is_saved, with_pretrained_backbone
from .keys import key_of, mark, own_keys, readers_of, refuse_foreign, refuse_unread, section_of, source_key
from .validation import validate

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True)
class Plan:
    """Everything that one job is asked to do.

    Attributes:
        command: Its name on the command line.
        config: The settings as plain dicts, checked against the recipe's settings class. No ``_target_``
            in them comes from a checkpoint.
        choices: The option taken from each group.
        checkpoint: What is resumed, evaluated or predicted with.
        restarts: The folder of a resumed run that had no checkpoint yet.
    """

    command: str
    config: dict[str, Any]
    choices: dict[str, str]
    checkpoint: "Checkpoint | None"
    restarts: Path | None = None

    @property
    def spec(self) -> RecipeSpec:
        """The recipe."""
        return registry.recipe(self.config["recipe"])

    @cached_property
    def source(self) -> "Checkpoint | None":
        """Where the weights come from: the checkpoint, or the file that ``weights`` names."""
        from ..checkpoints.checkpoint import read_checkpoint

        weights = self.config.get("weights")
        return self.checkpoint or (read_checkpoint(Path(weights)) if weights else None)

    def saved(self) -> dict[str, Any]:
        """The settings as a checkpoint carries them: option names, and plain values under dotted keys."""
        values = {key: value for key, value in flatten(self.config).items() if is_saved(key, self.spec)}
        return {"choices": self.choices, "values": values}

    def require_complete(self) -> None:
        """Refuse settings that can be shown but not run."""
        for key, value in flatten(self.config).items():
            if value == "???":
                raise UserError(f"This command needs {key}. Add {key}=… to it.")
            if is_saved(key, self.spec) and not is_plain(value):
                raise UserError(f"{key}={value} cannot be saved: use numbers, lists and text without '${{'.")

    def memory_advice(self, on_host: bool) -> str:
        """Name the keys that this job may lower, with their values, for when memory has run out."""
        values, keys, trains = flatten(self.config), list(self.spec.memory_keys), self.command == "train"
        if on_host:
            keys[1:1] = ["data.num_workers", "data.cache_gib"]
        named = [
            key if values[key] is None else f"{key} (now {str(values[key]).replace(' ', '')})"
            for key in dict.fromkeys(keys)
            if self.command in (readers_of(key, self.spec) or ())
            and key in values
            and not (self.checkpoint and mark(self.spec, key, "with_weights"))
        ]
        advice = f"Lower {', '.join(named[:-1])}{' or ' * (len(named) > 1)}{''.join(named[-1:])}."
        if trains:
            advice += "\nRaising trainer.accumulate_grad_batches makes up for a smaller batch."
        if trains and not on_host and self.config.get("cuda_graphs", False) is not False:
            advice += " cuda_graphs=false can save some too."
        return advice


def plan(command: str, overrides: Sequence[str]) -> Plan:
    """Work out one job's settings. Nothing is instantiated and nothing is written."""
    refuse_foreign(command, overrides)
    own = [override for override in overrides if override.partition("=")[0] in own_keys(command)]
    job = _shared_settings(command, [override for override in overrides if override not in own])
    if command not in ("train", "eval", *job.spec.commands):
        raise UserError(f"recipe={job.spec.name} has no {command} command.\nSee: fulgurite {command} --help")
    refuse_unread(command, job.spec, overrides)
    if command in job.spec.commands and (settings := job.spec.commands[command].settings):
        job.config.update(_own_settings(settings, own))
    validate(job.config, job.spec.settings)
    _refuse_others_options(job)
    return job


def _own_settings(settings: type, overrides: Sequence[str]) -> dict[str, Any]:
    """The command's own keys: their defaults, and what is typed."""
    marks, typed = marks_of(settings), list(map(key_of, overrides))
    paths = [key for key in marks if marks[key].get("path")]
    given = values_of(overrides, paths)
    values = {
        each.name: given[each.name] if each.name in typed else each.default for each in fields(settings)
    }
    validate(values, settings)
    return values


def _shared_settings(command: str, overrides: Sequence[str]) -> Plan:
    typed, source = {key_of(override): override for override in overrides}, source_key(command)
    if path := source in typed and values_of([typed[source]], [source])[source]:
        from ..checkpoints.checkpoint import read_checkpoint, read_start

        if command == "train" and (start := read_start(Path(path))):
            return Plan(command, *inherit(command, overrides, start), None, restarts=start.path.parent)
        checkpoint = read_checkpoint(Path(path))
        return Plan(command, *inherit(command, overrides, checkpoint), checkpoint)
    if source == "checkpoint":
        raise UserError(f"{command} needs checkpoint=PATH: a run's folder or a .ckpt file.")
    providers = registry.providers(command)
    needs = {key: words for own in providers.values() for key, words in own.needs.items()}
    has_data = any(typed.get(key, "=null").partition("=")[2] != "null" for key in needs)
    if needs and not has_data:
        raise UserError(f"{command} needs {' or '.join(needs.values())}.")
    if "recipe" not in typed and "preset" not in typed:
        if len(providers) != 1 or command in TRAINING:
            other_way = ", or resume=PATH to continue a run" if source else ""
            raise UserError(f"{command} needs recipe={'|'.join(providers or registry.recipes())}{other_way}.")
        overrides = [f"recipe={next(iter(providers))}", *overrides]
    outline = defaults_of(overrides)
    spec = registry.recipe(outline.tree.get("recipe"))
    has_root = (
        typed["data.root"].partition("=")[2] != "null"
        if "data.root" in typed
        else outline.values.get("data.root")
    )
    if spec.demo_preset and not ("preset" in outline.choices or has_data or has_root):
        overrides = [*overrides, f"preset={spec.demo_preset}"]
    for group, option in spec.implied_options.items():
        if key_of(option) not in typed and group in map(section_of, typed):
            overrides = [*overrides, option]
    defaults = defaults_of(overrides)
    config = resolved(compose(overrides, defaults))
    if command == "train" and config.get("weights"):
        return Plan(command, *with_pretrained_backbone(overrides, Path(config["weights"])), None)
    return Plan(command, config, dict(defaults.choices), None)


def _refuse_others_options(job: Plan) -> None:
    for other in registry.recipes().values():
        for group, options in other.own_options.items():
            if job.choices.get(group) in set(options) - set(job.spec.own_options.get(group, ())):
                others = ", ".join(option for option in groups()[group] if option not in options)
                raise UserError(
                    f"{group}={job.choices[group]} is for recipe={other.name}.\nChoose from {others}."
                )
