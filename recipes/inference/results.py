"""A command's files, which appear together once all are whole, and replace none."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.planning import Plan
from ..system import signals
from ..system.console import console
from ..system.output_folder import all_or_none, new_folder, refuse_overwriting, writable

INCOMPLETE = "incomplete"


@dataclass
class Draft:
    """The ``folder`` that results are written in, and for how many ``images`` it has them so far."""

    folder: Path
    images: int = 0


@contextmanager
def results(plan: Plan, names: Sequence[str]) -> Iterator[Path]:
    """Give a hidden folder to write ``names`` in. They move to ``output_dir`` only if the block ends well."""
    label = f"{plan.config['recipe']}-{plan.command}"
    with console(), all_or_none(plan.config["output_dir"], label, names) as draft:
        yield draft
    print(f"Results in {draft.parent}")


@contextmanager
def growing_results(plan: Plan, names: Sequence[str]) -> Iterator[Draft]:
    """As :func:`results`, for files that are useful before they are whole.

    They grow in a folder called ``incomplete``, which stays if the block ends badly after its first image.
    """
    asked = plan.config["output_dir"]
    is_new = not asked or not os.path.lexists(asked)
    folder = Path(asked or new_folder(f"{plan.config['recipe']}-{plan.command}"))
    with console(), writable(folder):
        refuse_overwriting(folder, names)
        draft = Draft(_numbered_folder(folder, INCOMPLETE))
        try:
            yield draft
            refuse_overwriting(folder, names)  # another command may have been given the same folder
        except BaseException:
            if draft.images:
                signals.say(f"The results of {draft.images:,} images are kept in {draft.folder}")
            else:
                shutil.rmtree(draft.folder, ignore_errors=True)
                with suppress(OSError):
                    if is_new:
                        folder.rmdir()
                    if not asked:
                        folder.parent.rmdir()  # outputs/, if nothing else is in it
            raise
        for name in names:
            if (draft.folder / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (draft.folder / name).rename(folder / name)
        shutil.rmtree(draft.folder)
    print(f"Results in {folder}")


def _numbered_folder(parent: Path, name: str) -> Path:
    """Create the first of ``NAME``, ``NAME-2``, … that does not exist."""
    parent.mkdir(parents=True, exist_ok=True)
    path, numbers = parent / name, itertools.count(2)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = parent / f"{name}-{next(numbers)}"
        else:
            return path


def write_description(file: Path, plan: Plan, entries: Mapping[str, Any]) -> None:
    """The JSON that says what the files beside it hold."""
    assert plan.checkpoint
    about = {"version": 1, "recipe": plan.config["recipe"], "checkpoint": str(plan.checkpoint.path)}
    file.write_text(json.dumps(about | dict(entries), indent=2, allow_nan=False) + "\n")
