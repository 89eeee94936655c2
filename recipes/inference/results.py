"""Write a command's result files, so that they appear together once all are whole, and replace none."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.planning import Plan
from ..errors import UserError
from ..system import signals
from ..system.console import console
from ..system.output_folder import create_numbered, new_folder, writable

INCOMPLETE = "incomplete"


@dataclass
class Draft:
    """The ``folder`` that results are written in, and for how many ``images`` it has them so far."""

    folder: Path
    images: int = 0


@contextmanager
def results(plan: Plan, names: Sequence[str]) -> Iterator[Path]:
    """Write a command's result files, so that they appear in ``output_dir`` together or not at all.

    Args:
        plan: Gives the output folder.
        names: The files that may be written. None of them may exist there.

    Yields:
        A hidden folder to write them in. They move out of it if the block raises no exception.
    """
    with console(), staged_results(plan, names) as draft:
        yield draft.folder
    print(f"Results in {draft.folder.parent}")


@contextmanager
def incremental_results(plan: Plan, names: Sequence[str]) -> Iterator[Draft]:
    """As :func:`results`, in a folder called ``incomplete``, for files that are useful in part too."""
    with console(), staged_results(plan, names, INCOMPLETE) as draft:
        yield draft
    print(f"Results in {draft.folder.parent}")


@contextmanager
def staged_results(plan: Plan, names: Sequence[str], draft_name: str | None = None) -> Iterator[Draft]:
    """Give a draft folder within the output folder, and move its files out of it if the block ends well.

    ``names`` appear in their order. If the block ends badly nothing stays, unless the draft has the results
    of some ``images``. Without a ``draft_name`` the folder is hidden.
    """
    asked = plan.config["output_dir"]
    is_new = not asked or not os.path.lexists(asked)
    folder = Path(asked or new_folder(f"{plan.config['recipe']}-{plan.command}"))
    with writable(folder):
        _refuse_overwriting(folder, names)
        draft = Draft(create_numbered(folder / (draft_name or f".partial-{os.getpid()}"), Path.mkdir))
        moved: list[Path] = []
        try:
            yield draft
            _refuse_overwriting(folder, names)  # another command may have been given the same folder
            for name in (name for name in names if (draft.folder / name).exists()):
                moved.append(folder / name)
                (folder / name).parent.mkdir(exist_ok=True)
                (draft.folder / name).rename(folder / name)
        except BaseException:
            if draft.images:
                signals.say(f"The results of {draft.images:,} images are kept in {draft.folder}")
                raise
            shutil.rmtree(draft.folder, ignore_errors=True)
            with suppress(OSError):
                for path in moved:
                    path.unlink(missing_ok=True)
                if is_new:
                    folder.rmdir()
                if not asked:
                    folder.parent.rmdir()  # outputs/, if nothing else is in it
            raise
        shutil.rmtree(draft.folder)


def _refuse_overwriting(folder: Path, names: Sequence[str]) -> None:
    """Refuse if a file exists. Of several, name the last: it is the one that makes a result whole."""
    for name in reversed(names):
        if os.path.lexists(folder / name):
            raise UserError(f"output_dir {folder} already holds {name}.\nChoose another output_dir.")


def write_description(file: Path, plan: Plan, entries: Mapping[str, Any]) -> None:
    """Write the JSON that says what the files beside it hold."""
    assert plan.checkpoint
    about = {"version": 1, "recipe": plan.config["recipe"], "checkpoint": str(plan.checkpoint.path)}
    file.write_text(json.dumps(about | dict(entries), indent=2, allow_nan=False) + "\n")
