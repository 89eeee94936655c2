"""What a recipe gives the runner.

A recipe is a package beside ``face`` whose ``recipe.py`` has ``assemble(plan, trainer) -> Parts`` and
``built_in_images(size)``, with ``configs/recipe/NAME.yaml`` and ``configs/preset/NAME_demo.yaml``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lightning import Callback, LightningDataModule

from .task import Task


@dataclass
class Parts:
    """A recipe, put together and checked.

    Attributes:
        description: A line on the data, printed at the start.
        save: Writes the recipe's own files into the output folder, before the first step.
        unreadable: Names the images skipped so far.
    """

    task: Task
    data: LightningDataModule
    callbacks: list[Callback]
    class_names: list[str]
    description: str
    save: Callable[[Path], None]
    unreadable: Callable[[], list[str]]
