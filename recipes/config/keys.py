"""Which commands read which keys, so that none is typed in vain.

A table maps patterns of keys to the commands that read them, and the first pattern that fits decides. A
pattern covers the keys below it too, unless it ends in ``=``, as for the choice of a group's option. A
recipe's own table, ``READERS`` in its ``keys.py``, comes before the one here.
"""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec

from ..errors import UserError
from .composition import groups
from .overrides import OWN_KEYS, key_of

Readers = Mapping[str, tuple[str, ...]]

TRAINING = ("train", "check", "preview")  # the last two try out a command line of train's
MEASURING = (*TRAINING, "eval")
DEPLOYING = ("predict", "export")
RUNNING = (*MEASURING, *DEPLOYING)
COMMANDS = (*RUNNING, "pack", "propose")

_TRAINING_LOOP = (
    *("m??_epochs", "m??_steps", "max_time", "accumulate_grad_batches", "gradient_clip_*", "sync_batchnorm"),
    *("check_val_every_n_epoch", "val_check_interval", "num_sanity_val_steps", "limit_train_batches"),
    *("log_every_n_steps", "overfit_batches", "enable_model_summary"),
)
_DEVICE = ("accelerator", "devices", "precision", "benchmark", "deterministic")
_READERS: Readers = {
    "resume": ("train",),
    "checkpoint": ("eval", *DEPLOYING),
    **dict.fromkeys(("recipe", "preset", "output_dir", "cpu_threads", "data.num_workers"), COMMANDS),
    "seed": (*RUNNING, "propose"),
    **dict.fromkeys(("checkpoint_minutes", "optimizer", "schedule"), TRAINING),
    "data.batch_size": (*MEASURING, "predict"),
    "data": MEASURING,
    "backbone": RUNNING,
    **{f"augment.{name}": RUNNING for name in ("size", "resize", "mean", "std", "padding", "crop_area")},
    "augment": TRAINING,
    **{f"trainer.{name}": TRAINING for name in _TRAINING_LOOP},
    **{f"trainer.{name}": (*MEASURING, "predict") for name in _DEVICE},
    "trainer=": (*MEASURING, "predict"),
    **dict.fromkeys(("trainer", "logger", "ddp_timeout_minutes"), MEASURING),
}
# What a command does anyway where it has no trainer and no logger, so that a script may say it to all.
_ALWAYS_TRUE = (
    *("trainer=cpu", "trainer.accelerator=cpu", "trainer.devices=1"),
    *("logger=csv", "logger.offline=true"),
)


def refuse_foreign(command: str, overrides: Sequence[str]) -> None:
    """Refuse other commands' own keys, which would not compose. With a plus, such a name is the user's."""
    for override in overrides:
        key = key_of(override)
        owners = [other for other in OWN_KEYS if key in OWN_KEYS[other] and override.startswith(key)]
        readers = _READERS[key] if key in ("resume", "checkpoint") else owners
        if readers and command not in readers:
            raise _ignored(command, key, readers)


def refuse_unread(command: str, recipe: str, overrides: Sequence[str]) -> None:
    """Refuse the settings that ``command`` would ignore for this recipe."""
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2]
        is_interpolated = any(f"${{{key}}}" in other for other in overrides)
        if is_interpolated or value == "null" or override.lstrip("+").lower() in _ALWAYS_TRUE:
            continue
        readers = readers_of(key, recipe)
        if readers is not None and command not in readers:
            raise _ignored(command, key, readers)
        if readers is None and override.startswith(key) and (owners := list(_recipes_reading(key, command))):
            raise UserError(
                f"{key}= is for {_listed(owners)} checkpoints, and this one is {recipe}. Leave it out."
            )


def readers_of(key: str, recipe: str) -> tuple[str, ...] | None:
    """The commands that read the key. None if no table knows it, as with a user's own groups."""
    return _look_up(key, _table_of(recipe)) or _look_up(key, _READERS)


def _look_up(key: str, table: Readers) -> tuple[str, ...] | None:
    fitting = (name for name in table if name == f"{key}=" or fnmatchcase(f"{key}.", f"{name}.*"))
    return next((table[name] for name in fitting), None)


def _table_of(recipe: str) -> Readers:
    package, module = f"..{recipe}", f"..{recipe}.keys"
    has_one = find_spec(package, __package__) and find_spec(module, __package__)
    return import_module(module, __package__).READERS if has_one else {}


def _recipes_reading(key: str, command: str) -> Iterator[str]:
    if key in OWN_KEYS.get(command, ()):
        yield from (recipe for recipe in groups()["recipe"] if command in _table_of(recipe).get(key, ()))


def _ignored(command: str, key: str, readers: Sequence[str]) -> UserError:
    cure = "Leave it out."
    if key in ("resume", "checkpoint"):
        source = next((name for name in ("resume", "checkpoint") if command in _READERS[name]), None)
        cure = f"For {command}, write {f'{source}=PATH' if source else 'recipe=NAME'}."
    elif key in ("input", "tags"):
        cure = f"For {command}, write data.root=PATH."
    elif (command, key) == ("predict", "data.root"):
        cure = "Write input=PATH: an image or a folder."
    named = [reader for reader in readers if reader not in TRAINING[1:]]
    return UserError(f"{key}= belongs to {_listed(named)}, and would be ignored here. {cure}")


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
