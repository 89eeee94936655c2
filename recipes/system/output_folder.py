"""Create and claim the output folder, and write its files atomically."""

import itertools
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ..errors import UserError
from .out_of_memory import full_disk

CONFIG, METRICS, HISTORY = "config.yaml", "metrics.json", "metrics.csv"
CHECKPOINTS, PICTURES, TABLES = "checkpoints", "pictures", "tables"
LAST, BEST = "last.ckpt", "best.ckpt"
START, UNDONE = "start.json", "metrics-undone.csv"
JOB = "slurm.json"
OUTPUTS = "outputs"
_SIGNS_OF_A_RUN = (CONFIG, METRICS, HISTORY, CHECKPOINTS, START)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write beside ``path`` and rename, so that a crash leaves the old file or the new, never half of one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with report_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(FileNotFoundError, NotADirectoryError):
            partial.unlink()


@contextmanager
def report_full_disk(path: Path) -> Iterator[None]:
    """Report a full disk as an ``OSError`` with this path, whatever the writer has made of it."""
    try:
        yield
    except Exception as error:
        if full := full_disk(error):
            raise OSError(full.errno, full.strerror, str(path)) from error
        raise


def remove_leftovers(folder: Path) -> None:
    """Delete what a kill in mid-write left beside a run's files."""
    for place in ("", CHECKPOINTS, PICTURES, TABLES):
        for partial in (folder / place).glob(".*.partial"):
            partial.unlink(missing_ok=True)


def resume_command(folder: Path) -> str | None:
    """What continues the run in ``folder``, spelt for a shell, if anything does."""
    if not (folder / CHECKPOINTS / LAST).exists() and not (folder / START).exists():
        return None
    return f"fulgurite train resume={shlex.quote(str(folder))}"


def atomic_copy(source: Path, path: Path) -> None:
    with source.open("rb") as original, atomic_write(path) as file:
        shutil.copyfileobj(original, file)


def numbered(path: Path) -> Iterator[Path]:
    """Yield ``path``, and then ``NAME-2``, ``NAME-3``, … beside it, with its suffix."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def create_numbered(path: Path, create: Callable[[Path], object]) -> Path:
    """Create the first of :func:`numbered` for which ``create`` raises no ``FileExistsError``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    candidates = numbered(path)
    while True:
        with suppress(FileExistsError):
            create(path := next(candidates))
            return path


def new_folder(label: str) -> Path:
    """Create ``outputs/LABEL-DATE-TIME``, numbered if another run took that name in the same second."""
    path = Path(OUTPUTS, f"{label}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    with writable(path):
        return create_numbered(path, Path.mkdir)


def new_file(path: Path) -> IO[bytes]:
    """Open ``path`` for writing, numbered if it exists."""
    with writable(path.parent):
        return create_numbered(path, lambda free: free.touch(exist_ok=False)).open("wb")


def refuse_if_taken(path: Path) -> None:
    if found := [name for name in _SIGNS_OF_A_RUN if (path / name).exists()]:
        raise _taken(path, found[0])


class Claim:
    """A new run's hold on its folder, which it can give up if it fails before its first step.

    With ``again``, the folder is the one that this very run had before its job was requeued.
    """

    def __init__(self, path: Path | None, label: str, *, again: bool = False) -> None:
        self._created = path is None or not path.exists()
        self.path = path or new_folder(label)
        if not again:
            refuse_if_taken(self.path)
        with writable(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._found = {entry.name for entry in self.path.iterdir()}
            try:
                (self.path / CONFIG).touch(exist_ok=again)  # of two runs that start together, one gets here
            except FileExistsError:
                raise _taken(self.path, CONFIG) from None

    def give_up(self) -> None:
        """Remove what the run wrote. In a folder that the user made, only what would block the next run."""
        if self._created:
            shutil.rmtree(self.path, ignore_errors=True)
            return
        for name in {CONFIG, HISTORY, START, JOB} - self._found:
            (self.path / name).unlink(missing_ok=True)


def _taken(path: Path, sign: str) -> UserError:
    command = resume_command(path)
    cure = f", or continue that run with: {command}" if command else "."
    return UserError(f"output_dir {path} already holds a run ({sign}).\nChoose another output_dir{cure}")


@contextmanager
def writable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "Free some space, or choose" if full_disk(error) else "Choose"
        raise UserError(f"Cannot write to {path}: {error.strerror}. {cure} another output_dir.") from error
