"""What a recipe gives ``train`` and ``eval``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lightning import Callback, LightningDataModule

from ..data.splits.trained_on import TrainedOn
from .task import Task


@dataclass
class Parts:
    """A recipe, put together and checked.

    Attributes:
        description: A line on the data, printed at the start.
        save: Writes the recipe's own files into the output folder, before the first step.
        unreadable: Names the images skipped so far.
        trained_on: What the run's checkpoints remember of its data.
        validation: Changes whenever the data behind the ``val/`` figures does.
    """

    task: Task
    data: LightningDataModule
    callbacks: list[Callback]
    class_names: list[str]
    description: str
    save: Callable[[Path], None]
    unreadable: Callable[[], list[str]]
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    validation: str = ""
