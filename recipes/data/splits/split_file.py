"""``split.json``, in which a run records what it held out, for ``resume`` and ``eval`` to read back."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...system.output_folder import atomic_write

SPLIT = "split.json"
VERSION = 1


def check_share(share: float) -> None:
    if not isinstance(share, float) or not 0 < share < 1:
        raise UserError(f"data.holdout is {share!r}. Give a share between 0 and 1, or set data.val_root.")


def write_split(folder: Path, record: Mapping[str, Any], load: Callable[[Path], object]) -> None:
    """Replace only a file that ``load`` reads: any other of that name is the user's own."""
    file = folder / SPLIT
    if file.exists():
        try:
            load(file)
        except UserError:
            raise UserError(f"The run would overwrite {file}. Choose another output_dir.") from None
    with atomic_write(file) as stream:  # a resumed run rewrites the split that it depends on
        stream.write(json.dumps({"version": VERSION, **record}).encode() + b"\n")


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
