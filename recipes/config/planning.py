"""Compose a job's settings from the config groups, a checkpoint and the overrides, in rising priority."""

from collections.abc import Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from .. import registry
from ..errors import UserError
from ..settings import TRAINING, marks_of, types_of
from ..spec import RecipeSpec
from .composition import Defaults, compose, defaults_of, flatten, groups, resolved, values_of
from .inheritance import inherit, is_plain, is_saved, with_pretrained_backbone
from .keys import (
    key_of,
    mark,
    marked,
    optional_checkpoint,
    own_keys,
    possible_specs,
    readers_of,
    refuse_foreign,
    refuse_unread,
    section_of,
    source_key,
)
from .preprocessing import settle_input
from .sources import checkpoint_of, in_rgb, starting_weights, with_named_weights
from .targets import OWN_CLASS, TARGET, allow_local_imports, import_target, own_targets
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
        overrides: What the plan came of.
        own_classes: Each section whose ``_target_`` is the user's own, with that target.
        to_repeat: The overrides that name the user's code or config files, which no checkpoint carries.
        weights: The file of starting weights, if planning had to read it.
    """

    command: str
    config: dict[str, Any]
    choices: dict[str, str]
    checkpoint: "Checkpoint | None"
    restarts: Path | None = None
    overrides: Sequence[str] = ()
    own_classes: dict[str, str] = field(default_factory=dict)
    to_repeat: Sequence[str] = ()
    weights: "Checkpoint | None" = None

    @property
    def spec(self) -> RecipeSpec:
        """The recipe."""
        return registry.recipe(self.config["recipe"])

    @cached_property
    def source(self) -> "Checkpoint | None":
        """Where the weights come from: the checkpoint, or the file that ``weights`` names."""
        return self.checkpoint or self.weights or in_rgb(starting_weights(self.config), self.config)

    def saved(self) -> dict[str, Any]:
        """The settings as a checkpoint carries them: option names, and plain values under dotted keys."""
        values = {key: value for key, value in flatten(self.config).items() if is_saved(key, self.spec)}
        # A run can go on without a callback, with a warning.
        values |= {each + OWN_CLASS: True for each in self.own_classes if section_of(each) != "callbacks"}
        return {"choices": self.choices, "values": values}

    def require_complete(self) -> None:
        """Refuse settings that can be shown but not run."""
        for section, target in self.own_classes.items():
            if section != "callbacks":  # a callback without a name, which has its own words
                import_target(section, target)
        for key, value in flatten(self.config).items():
            if value == "???" and self.command in (readers_of(key, self.spec) or [self.command]):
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
        for key in marked(self.spec, "costs_memory") if trains and not on_host else ():
            advice += "" if values[key] is False else f" {key}=false can save some too."
        return advice


def plan(command: str, overrides: Sequence[str]) -> Plan:
    """Work out one job's settings. Nothing is instantiated and nothing is written."""
    refuse_foreign(command, overrides)
    for recalls in filter(None, (own.recalls for own in registry.providers(command).values())):
        overrides = [*resolve_name(recalls)(overrides), *overrides]
    checkpoint, restarts = checkpoint_of(command, overrides)
    specs = [registry.recipe(checkpoint.recipe)] if checkpoint else possible_specs(overrides)
    command_keys = own_keys(command).keys() - (types_of(specs[0].settings) if len(specs) == 1 else ())
    of_command = [override for override in overrides if override.partition("=")[0] in command_keys]
    of_recipe = [override for override in overrides if override not in of_command]
    config, defaults, weights = (
        (*inherit(command, of_recipe, checkpoint), None) if checkpoint else _new_run(command, of_recipe)
    )
    spec = registry.recipe(config["recipe"])
    if command not in ("train", "eval", *spec.commands):
        raise UserError(f"recipe={spec.name} has no {command} command.\nSee: fulgurite {command} --help")
    if checkpoint and not source_key(command) and spec.name not in (takers := optional_checkpoint(command)):
        raise UserError(
            f"{command} takes checkpoint= only for recipe={'|'.join(takers)}, and this one is {spec.name}.\n"
            f"Write recipe={spec.name} in its place."
        )
    refuse_unread(command, spec, overrides)
    if command in spec.commands and (settings := spec.commands[command].settings):
        config |= _command_settings(settings, of_command)
    validate(config, spec.settings)
    _refuse_others_options(spec, defaults.choices)
    choices = dict(defaults.choices)
    if not restarts and (command == "train" or checkpoint):
        settle_input(config, checkpoint or weights, overrides)
        checkpoint, weights = in_rgb(checkpoint, config), in_rgb(weights, config)
    if checkpoint and checkpoint.network is not None:
        choices["backbone"] = "onnx"
    if checkpoint and checkpoint.name and config["checkpoint"]:
        config["checkpoint"] = checkpoint.name
    options = defaults_of(defaults.options) if defaults.users_own else defaults
    if own_classes := own_targets(flatten(config), options.values):
        allow_local_imports()
    return Plan(
        command,
        config,
        choices,
        None if restarts else checkpoint,
        restarts,
        tuple(overrides),
        own_classes,
        [*defaults.users_own, *(override for override in overrides if "._" in key_of(override))],
        weights,
    )


def _command_settings(settings: type, overrides: Sequence[str]) -> dict[str, Any]:
    """The command's own keys: their defaults, and what is typed."""
    marks, typed = marks_of(settings), list(map(key_of, overrides))
    paths = [key for key in marks if marks[key].get("path")]
    given = values_of(overrides, paths)
    values = {
        each.name: given[each.name] if each.name in typed else _default(each) for each in fields(settings)
    }
    validate(values, settings)
    return values


def _default(key: Field[Any]) -> Any:
    """A key without one is asked for."""
    if key.default_factory is not MISSING:
        return key.default_factory()
    return (
        "???" if key.default is MISSING else list(key.default) if type(key.default) is tuple else key.default
    )


def _new_run(command: str, overrides: Sequence[str]) -> tuple[dict[str, Any], Defaults, "Checkpoint | None"]:
    """A new job's settings, with its implied recipe, demo preset and options, and its starting weights."""
    typed = {key_of(override): override.partition("=")[2] for override in overrides}
    providers = registry.providers(command)
    needs = {key: words for own in providers.values() for key, words in own.needs.items()}
    if needs and all(typed.get(key, "null") == "null" for key in needs):
        raise UserError(f"{command} needs {' or '.join(needs.values())}.")
    if "recipe" not in typed and "preset" not in typed:
        if len(providers) != 1 or command in TRAINING:
            other_way = ", or resume=PATH to continue a run" if source_key(command) else ""
            raise UserError(f"{command} needs recipe={'|'.join(providers or registry.recipes())}{other_way}.")
        overrides = [f"recipe={next(iter(providers))}", *overrides]
    outline = defaults_of(overrides)
    spec = registry.recipe(outline.tree.get("recipe"))
    data_keys = ["data.root", *needs, *(key + TARGET for key in marked(spec, "replaces_root"))]
    has_data = any(typed.get(key, outline.values.get(key)) not in (None, "null") for key in data_keys)
    if spec.demo_preset and "preset" not in outline.choices and not has_data:
        overrides = [*overrides, f"preset={spec.demo_preset}"]
    for group, option in spec.implied_options.items():
        if key_of(option) not in typed and group in map(section_of, typed):
            overrides = [*overrides, option]
    overrides = with_named_weights(overrides, spec)
    defaults = defaults_of(overrides)
    # A file of weights may bring another backbone, which has keys that this one lacks.
    known = [x for x in overrides if not x.startswith("backbone.") or key_of(x) in defaults.values]
    config = resolved(compose(known, defaults))
    if command == "train" and (source := starting_weights(config)):
        return *with_pretrained_backbone(overrides, source), source
    return config if known == list(overrides) else resolved(compose(overrides, defaults)), defaults, None


def _refuse_others_options(spec: RecipeSpec, choices: dict[str, str]) -> None:
    for other in registry.recipes().values():
        for group, options in other.own_options.items():
            if choices.get(group) in set(options) - set(spec.own_options.get(group, ())):
                others = ", ".join(option for option in groups()[group] if option not in options)
                raise UserError(
                    f"{group}={choices[group]} is for recipe={other.name}.\nChoose from {others}."
                )
