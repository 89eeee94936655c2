"""Continue a folder's wandb run, so that it holds each row of ``metrics.csv`` once.

wandb buffers what it is given, so after a kill it can be behind the checkpoint as well as ahead of it. Each
row therefore carries its number, and a resumed run looks up the last one that arrived.
"""

import json
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROW = "history_row"
_STEP = "trainer/global_step"
_FILE_HEADER, _BLOCK = 7, 32768
_FRAGMENT = struct.Struct("<IHB")  # checksum, length, kind
_ENDS_A_RECORD = (1, 4)  # the kinds FULL and LAST


def earlier_parts(save_dir: Path) -> list[Path]:
    """The log file of each earlier start of the run, the oldest first. ``mend`` renames the empty ones."""
    found = save_dir.glob("wandb/*run-*/run-*")
    files = [file for file in found if file.suffix in (".wandb", ".empty")]
    return sorted(files, key=lambda file: file.parent.name.removeprefix("offline-"))


def run_id(noted: object, parts: list[Path]) -> str | None:
    """The one in the checkpoint or, if it names none, that of the latest part."""
    if isinstance(noted, str) and re.fullmatch(r"[\w.=-]+", noted):
        return noted
    return parts[-1].stem.removeprefix("run-") if parts else None


def mend(parts: list[Path]) -> None:
    """Cut a log that a kill ended back to its last whole record, or ``wandb sync`` stops at that file."""
    for part in parts:
        if not part.parent.name.startswith("offline-"):
            continue
        end = max((end for _, end in _records(part)), default=0)
        if not end:
            part.rename(part.with_suffix(".empty"))
        elif end < part.stat().st_size:
            os.truncate(part, end)


def rows_held(run: Any, parts: list[Path]) -> int | None:
    """How many rows the continued ``run`` already has. None if nothing tells."""
    parts = [part for part in parts if part.stem == f"run-{run.id}"]
    if not run.offline and not (parts and parts[-1].parent.name.startswith("offline-")):
        return run.summary.get(ROW, None if run.summary.get(_STEP) else 0)
    for part in reversed(parts):
        held, has_figures = None, False
        for row in _history(part):
            held, has_figures = row.get(ROW, held), has_figures or "epoch" in row
        if held or has_figures:  # earlier releases did not number them
            return None if held is None else json.loads(held)
    return 0 if parts else None


def _history(part: Path) -> Iterator[dict[str, str]]:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from wandb.proto import wandb_internal_pb2

    for data, _ in _records(part):
        try:
            record = wandb_internal_pb2.Record.FromString(data)  # type: ignore[attr-defined]
        except DecodeError:
            return
        yield {item.key or ".".join(item.nested_key): item.value_json for item in record.history.item}


def _records(part: Path) -> Iterator[tuple[bytes, int]]:
    """The whole records of a LevelDB log, and where each ends. wandb has no public reader."""
    pending, place = b"", _FILE_HEADER
    with part.open("rb") as file:
        while block := file.read(_BLOCK):
            while place + _FRAGMENT.size <= len(block):
                _, length, kind = _FRAGMENT.unpack_from(block, place)
                place += _FRAGMENT.size + length
                if place > len(block):
                    return
                pending += block[place - length : place]
                if kind in _ENDS_A_RECORD:
                    yield pending, file.tell() - len(block) + place
                    pending = b""
            place = 0
