"""A command's files, which appear together once all are whole, and replace none."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..run.console import console
from ..run.folder import all_or_none
from ..run.settings import Plan


@contextmanager
def results(plan: Plan, names: Sequence[str]) -> Iterator[Path]:
    """Give a hidden folder to write ``names`` in. They move to ``output_dir`` only if the block ends well."""
    label = f"{plan.config['recipe']}-{plan.command}"
    with console(), all_or_none(plan.config["output_dir"], label, names) as draft:
        yield draft
    print(f"Results in {draft.parent}")


def write_description(file: Path, plan: Plan, entries: Mapping[str, Any]) -> None:
    """The JSON that says what the files beside it hold."""
    assert plan.checkpoint
    about = {"version": 1, "recipe": plan.config["recipe"], "checkpoint": str(plan.checkpoint.path)}
    file.write_text(json.dumps(about | dict(entries), indent=2, allow_nan=False) + "\n")
