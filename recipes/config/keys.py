"""What the specs say about a key, and the refusal of one that a command would ignore."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from .. import registry
from ..errors import UserError
from ..settings import EVERY_COMMAND, RUNNING, TRAINING, marks_of, types_of
from ..spec import RecipeSpec
from .targets import TARGET

# What a command does anyway where it has no trainer and no logger, so that a script may say it to all.
_ALWAYS_TRUE = (
    *("trainer=cpu", "trainer.accelerator=cpu", "trainer.devices=1"),
    *("logger=csv", "logger.offline=true"),
)


def key_of(override: str) -> str:
    """``+trainer.min_epochs=3`` gives ``trainer.min_epochs``."""
    return override.partition("=")[0].lstrip("+~")


def section_of(key: str) -> str:
    """``trainer.min_epochs`` gives ``trainer``."""
    return key.partition(".")[0]


def is_within(key: str, sections: Iterable[str]) -> bool:
    """Whether the key is one of these, or stands below one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def mark(spec: RecipeSpec, key: str, name: str, default: Any = None) -> Any:
    """One of the key's marks, or failing that its section's."""
    tables: Iterator[Any] = (marks for each, marks in marks_of(spec.settings).items() if _covers(each, key))
    return next((marks[name] for marks in tables if name in marks), default)


def marked(spec: RecipeSpec, name: str) -> dict[str, Any]:
    """The keys that have this mark themselves, each with its value."""
    return {key: dict(marks)[name] for key, marks in marks_of(spec.settings).items() if name in marks}


def own_keys(command: str | None = None, spec: RecipeSpec | None = None) -> dict[str, Any]:
    """The keys that a command alone has, with their marks. None stands for any command, or any recipe."""
    return {
        key: marks
        for each in ([spec] if spec else registry.recipes().values())
        for name, own in each.commands.items()
        if own.settings and command in (None, name)
        for key, marks in marks_of(own.settings).items()
    }


def possible_specs(overrides: Sequence[str]) -> list[RecipeSpec]:
    """The recipe that is typed, or else all of them."""
    every = list(registry.recipes().values())
    return [spec for spec in every if f"recipe={spec.name}" in overrides] or every


def is_taken_as_typed(key: str, specs: Sequence[RecipeSpec]) -> bool:
    """Whether the key holds a path or a name in each of these recipes that has it. Two may differ."""
    tables = [table for spec in specs for table in (marks_of(spec.settings), own_keys(spec=spec))]
    marks = [table[key] for table in tables if key in table]
    return {bool(each.get("path") or each.get("text")) for each in marks} == {True}


def source_key(command: str) -> str | None:
    """The key that gives the command a checkpoint, if it takes one."""
    takes_one = command == "eval" or any(own.takes_checkpoint for own in registry.providers(command).values())
    return "resume" if command == "train" else "checkpoint" if takes_one else None


def optional_checkpoint(command: str) -> list[str]:
    """The recipes for which a command that needs no checkpoint takes one all the same."""
    return [name for name, own in registry.providers(command).items() if own.may_take_checkpoint]


def readers_of(key: str, spec: RecipeSpec) -> list[str] | None:
    """The commands that read the key. None if the recipe does not know it, as with a user's own groups."""
    if section_of(key) not in marks_of(spec.settings):
        return None
    keys = [key]
    if key.endswith(TARGET):  # whoever reads any of a section may build its class
        section = key.removesuffix(TARGET)
        keys = [section, *(each for each in marks_of(spec.settings) if each.startswith(f"{section}."))]
    return [
        command for command in _commands(spec.commands) if any(_reads(command, each, spec) for each in keys)
    ]


def refuse_foreign(command: str, overrides: Sequence[str]) -> None:
    """Refuse other commands' own keys, which would not compose. With a plus, such a name is the user's."""
    for override in overrides:
        key, every = key_of(override), _commands(registry.commands())
        owners = [other for other in every if override.startswith(key) and key in own_keys(other)]
        if key in ("resume", "checkpoint"):
            owners = [other for other in every if key == source_key(other)]
            owners += [other for other in every if key == "checkpoint" and optional_checkpoint(other)]
        elif any(key in types_of(spec.settings) for spec in possible_specs(overrides)):
            continue
        if owners and command not in owners:
            raise _ignored(command, key, owners)


def refuse_unread(command: str, spec: RecipeSpec, overrides: Sequence[str]) -> None:
    """Refuse the settings that ``command`` would ignore for this recipe."""
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2]
        is_interpolated = any(f"${{{key}}}" in other for other in overrides)
        if is_interpolated or value == "null" or override.lstrip("+").lower() in _ALWAYS_TRUE:
            continue
        if command == "eval" and key.endswith(TARGET):  # a script may repeat all of a run's classes
            continue
        if key == "checkpoint":  # refuse_foreign's to judge: Embedder loads recipes that have no predict
            continue
        if (readers := readers_of(key, spec)) is not None and command not in readers:
            followers = [name for name, own in spec.commands.items() if own.reads_as in readers]
            raise _ignored(command, key, [reader for reader in readers if reader not in followers])
        of_other_recipes = own_keys(command).keys() - own_keys(command, spec) - types_of(spec.settings).keys()
        if override.startswith(key) and key in of_other_recipes:
            owners = [name for name, other in registry.recipes().items() if key in own_keys(command, other)]
            raise UserError(
                f"{key}= is for {_listed(owners)} checkpoints, and this one is {spec.name}. Leave it out."
            )


def _reads(command: str, key: str, spec: RecipeSpec) -> bool:
    shared, own = mark(spec, key, "read_by", TRAINING), spec.commands.get(command)
    if own and own.reads_as and _reads(own.reads_as, key, spec):
        return True
    patterns = own.reads if own else ()
    is_shared = shared == EVERY_COMMAND or command in shared
    return is_shared or key == source_key(command) or any(_covers(pattern, key) for pattern in patterns)


def _covers(pattern: str, key: str) -> bool:
    """A pattern covers the keys below it too, unless it ends in ``=``, for the choice of an option."""
    return pattern == f"{key}=" or fnmatchcase(f"{key}.", f"{pattern}.*")


def _commands(own: Iterable[str]) -> list[str]:
    return list(dict.fromkeys([*RUNNING, *own]))


def _ignored(command: str, key: str, readers: Sequence[str]) -> UserError:
    cure, takes_input = "Leave it out.", "input" in own_keys(command)
    if key in ("resume", "checkpoint"):
        cure = (
            f"For {command}, write {f'{source}=PATH' if (source := source_key(command)) else 'recipe=NAME'}."
        )
    elif key == "input":
        cure = f"For {command}, write data.root=PATH."
    elif key == "data.root" and takes_input:
        cure = "Write input=PATH: an image or a folder."
    named = [reader for reader in readers if reader not in TRAINING[1:]]
    return UserError(f"{key}= belongs to {_listed(named)}, and would be ignored here. {cure}")


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
