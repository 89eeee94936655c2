"""What can be wrong with a RecordIO file."""

from pathlib import Path


class RecordIOError(ValueError):
    """A ``.rec`` or ``.idx`` cannot be used. The message names the file and the cure."""


class DamagedRecordError(ValueError):
    """One record cannot be read. The message says why, without naming it."""


def stale_idx(idx: Path, rec: Path, evidence: str) -> RecordIOError:
    return RecordIOError(
        f"{idx} does not fit {rec.name}: {evidence}.\n"
        f"Restore the {idx.name} that was written with it, or remove it: {rec.name} can be read without one."
    )


def truncated(rec: Path, evidence: str) -> RecordIOError:
    return RecordIOError(f"{rec} is truncated: {evidence}.\nCopy, download or unpack it again.")
