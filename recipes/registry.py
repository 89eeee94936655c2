"""Find the installed recipes, through the entry-point group ``fulgurite.recipes``."""

import functools
import logging
from importlib import import_module
from importlib.metadata import entry_points

from .errors import UserError
from .spec import Command, RecipeSpec

log = logging.getLogger(__name__)


@functools.cache
def recipes() -> dict[str, RecipeSpec]:
    """Each recipe by its name. A package that cannot be loaded is named, and takes no other with it."""
    found: dict[str, RecipeSpec] = {}
    for entry in sorted(entry_points(group="fulgurite.recipes"), key=lambda entry: entry.name):
        try:
            spec = entry.load()
            if not isinstance(spec, RecipeSpec):
                raise TypeError("it is no RecipeSpec")
            import_module(spec.configs)
        except Exception as error:  # whatever its module raises
            log.warning("Leaving out the recipe %s, from %s: %s", entry.name, entry.value, error)
            continue
        if found.setdefault(spec.name, spec) is not spec:
            raise UserError(f"Two packages have a recipe called {spec.name}. Remove that of {entry.value}.")
    if not found:
        raise UserError("No recipe is registered. Install fulgurite again with pip, which registers its own.")
    return found


def recipe(name: object) -> RecipeSpec:
    """The recipe of that name."""
    if not isinstance(name, str) or name not in recipes():
        raise UserError(
            f"The recipe {name} is not installed. Install its package, or choose from {', '.join(recipes())}."
        )
    return recipes()[name]


def providers(command: str) -> dict[str, Command]:
    """The recipes that have this command, each with its form of it."""
    return {name: spec.commands[command] for name, spec in recipes().items() if command in spec.commands}


def commands() -> list[str]:
    """The names of the recipes' commands, which ``train`` and ``eval`` are not among."""
    return list(dict.fromkeys(name for spec in recipes().values() for name in spec.commands))
