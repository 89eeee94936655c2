"""What a recipe gives ``train`` and ``eval``."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from lightning import Callback, LightningDataModule

from ..data.splits.trained_on import TrainedOn
from .task import Task


@dataclass
class Parts:
    """A recipe, put together and checked. Only the ``task`` and its ``data`` are needed.

    Attributes:
        task: The model, and how it is trained and measured.
        data: Its loaders.
        callbacks: The recipe's own. They run before the user's.
        class_names: Checkpoints hold them, and refuse data with other classes.
        description: A line on the data, printed at the start.
        save: Writes the recipe's own files into the output folder, before the first step.
        finish: Writes those that follow from training, and gives lines for the summary.
        unreadable: Names the images skipped so far.
        trained_on: What the run's checkpoints remember of its data.
        validation: Changes whenever the data behind the ``val/`` metrics does.
    """

    task: Task
    data: LightningDataModule
    _: KW_ONLY
    callbacks: list[Callback] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    description: str = ""
    save: Callable[[Path], None] | None = None
    finish: Callable[[Path], list[str]] | None = None
    unreadable: Callable[[], list[str]] | None = None
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    validation: str = ""
