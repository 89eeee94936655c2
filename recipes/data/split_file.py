"""``split.json``, in which a run records what it held out, for ``resume`` and ``eval`` to read back."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import UserError

SPLIT = "split.json"
VERSION = 1


def replace_text(file: Path, text: str) -> None:
    """Write beside ``file`` and rename, since a resumed run rewrites the split that it depends on."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(text, encoding="utf-8", errors="surrogateescape")
    partial.replace(file)


def write_split(folder: Path, record: Mapping[str, Any], load: Callable[[Path], object]) -> None:
    """Replace only a file that ``load`` reads: any other of that name is the user's own."""
    file = folder / SPLIT
    if file.exists():
        try:
            load(file)
        except UserError:
            raise UserError(f"The run would overwrite {file}. Choose another output_dir.") from None
    replace_text(file, json.dumps({"version": VERSION, **record}) + "\n")


@contextmanager
def reading_split(file: Path) -> Iterator[dict[str, Any]]:
    """Give the record. A missing or mistyped entry met within the block is reported as a damaged file."""
    try:
        record = json.loads(file.read_bytes())
        if record["version"] > VERSION:
            raise UserError(f"{file} is a split of version {record['version']}. Upgrade Fulgurite.")
        yield record
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read the split {file} ({type(error).__name__}: {error}).\n"
            "Restore the file that the run wrote, or set data.val_root."
        ) from None
