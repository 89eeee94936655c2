"""What the recipes need of wandb, and it has no public name for: its log files and a sweep's keys."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FILE_HEADER, _BLOCK = 7, 32768
_FRAGMENT = struct.Struct("<IHB")  # checksum, length, kind
_ENDS_A_RECORD = (1, 4)  # the kinds FULL and LAST


def swept_keys(run: Any) -> set[str]:
    """The keys of ``run.config`` that a sweep has set. wandb drops what else is sent for them."""
    return set(run.config._locked)


def drop_anonymous_argument(logger: Any) -> None:
    """Lightning's ``WandbLogger`` always passes it to ``wandb.init``, which warns that it is gone."""
    logger._wandb_init.pop("anonymous", None)


def log_files(save_dir: Path) -> list[Path]:
    """The log of each start of a run, the oldest first, including those renamed to ``.empty``."""
    files = [file for file in save_dir.glob("wandb/*run-*/run-*") if file.suffix in (".wandb", ".empty")]
    return sorted(files, key=lambda file: file.parent.name.removeprefix("offline-"))


def run_id_of(log_file: Path) -> str:
    """The id of the run that wrote the file."""
    return log_file.stem.removeprefix("run-")


def is_offline(log_file: Path) -> bool:
    """Whether the file waits for ``wandb sync``."""
    return log_file.parent.name.startswith("offline-")


def read_history(log_file: Path) -> Iterator[dict[str, Any]]:
    """What each ``run.log`` was given, up to the first damaged record."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from wandb.proto import wandb_internal_pb2

    for data, _ in read_records(log_file):
        try:
            items = wandb_internal_pb2.Record.FromString(data).history.item  # type: ignore[attr-defined]
            row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        except (DecodeError, ValueError):
            return
        if row:
            yield row


def read_records(log_file: Path) -> Iterator[tuple[bytes, int]]:
    """The whole records of the file, a LevelDB log, and the offset at which each ends."""
    pending, offset = b"", _FILE_HEADER
    with log_file.open("rb") as file:
        while block := file.read(_BLOCK):
            while offset + _FRAGMENT.size <= len(block):
                _, length, kind = _FRAGMENT.unpack_from(block, offset)
                offset += _FRAGMENT.size + length
                if offset > len(block):
                    return
                pending += block[offset - length : offset]
                if kind in _ENDS_A_RECORD:
                    yield pending, file.tell() - len(block) + offset
                    pending = b""
            offset = 0
