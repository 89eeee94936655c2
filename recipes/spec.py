"""What the commands need to know about a recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .settings import RecipeSettings


@dataclass(frozen=True)
class Command:
    """A command that a recipe carries out in its own way, such as ``predict``.

    Attributes:
        run: ``module:function``. The function takes the :class:`Plan`.
        settings: A dataclass of the keys that only this command has, with their defaults.
        takes_checkpoint: Whether it needs ``checkpoint=``, which then gives the recipe and its settings.
        may_take_checkpoint: The same, if it works without one too.
        reads: Keys of the recipe that it takes, besides those that are marked as read by it.
        forgets: Keys that it does not take over from the checkpoint.
        needs: It needs one of these keys. Each has the words that ask for it.
        summary: For ``--help``, of a command that the built-in ones do not have.
        reads_as: Another command, such as ``predict``, whose keys of the recipe it takes too.
        recalls: ``module:function``. The function takes the typed overrides, and gives those that a file
            among them implies, such as its ``checkpoint=``.
    """

    run: str
    settings: type | None = None
    takes_checkpoint: bool = False
    reads: Sequence[str] = ()
    forgets: Sequence[str] = ()
    needs: Mapping[str, str] = field(default_factory=dict)
    summary: str = ""
    may_take_checkpoint: bool = field(default=False, kw_only=True)
    reads_as: str | None = field(default=None, kw_only=True)
    recalls: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class RecipeSpec:
    """A recipe, as an entry point of the group ``fulgurite.recipes`` names it.

    Every spec is loaded for ``--help``, so its module imports no torch, and names its functions as text.

    Attributes:
        name: As in ``recipe=NAME``.
        settings: Types its keys, and marks what a checkpoint passes on and what ``resume=`` may change.
        build: ``module:function``, for ``train`` and ``eval``. The function takes the :class:`Plan` and
            Lightning's ``Trainer``, and gives the :class:`Parts`.
        configs: The package that holds its config groups, ``recipe/NAME.yaml`` among them.
        commands: Its other commands, by name.
        demo_preset: Taken when there is neither a ``data.root`` nor a preset.
        help: For each command, lines of examples, and then after an empty line its common keys.
        implied_options: For a group, the override that is added when any of its keys is typed.
        own_options: Options of shared groups that suit no other recipe.
        memory_keys: The keys to lower when the device is out of memory, the likeliest first.
        headline_metrics: Shown in the table of a sweep, beside the one that chooses ``best.ckpt``.
        has_embeddings: Whether :class:`Embedder` can load its backbone.
        has_identities: Whether its classes are identities, none of which both trains and validates.
        opens_bare_weights: Whether ``checkpoint=backbone.pt`` is taken as a model of this recipe.
    """

    name: str
    settings: type[RecipeSettings]
    build: str
    configs: str = "fulgurite.configs"
    commands: Mapping[str, Command] = field(default_factory=dict)
    demo_preset: str | None = None
    help: Mapping[str, str] = field(default_factory=dict)
    implied_options: Mapping[str, str] = field(default_factory=dict)
    own_options: Mapping[str, Sequence[str]] = field(default_factory=dict)
    memory_keys: Sequence[str] = ("data.batch_size",)
    headline_metrics: Sequence[str] = ()
    has_embeddings: bool = False
    has_identities: bool = False
    opens_bare_weights: bool = False
