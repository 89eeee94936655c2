"""The processes that Lightning starts on this machine: they end together, and one of them says why."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import Stopped, UserError
from ...system import signals
from ...system.out_of_memory import Advice, causes, killed

if TYPE_CHECKING:
    from lightning import Trainer

_PARENT, _ERROR_FILE = "FULGURITE_FIRST_RANK", "FULGURITE_FAILURE_FILE"
_SIGNS_OF_A_LOST_PEER = ("by peer", "Connection reset", "gloo/transport", "remote process exited")
_POLL_SECONDS, _GRACE_SECONDS = 0.5, 20


def follow_first_rank() -> None:
    """In a rank that the first one started, end when that does. A GPU's collective would wait for it."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    if _PARENT in os.environ and os.name == "posix":
        threading.Thread(target=watch, args=(int(os.environ[_PARENT]),), daemon=True).start()


def report_to_first_rank(message: str) -> bool:
    """Leave an error for the first rank to print, if that started this one. The earliest one stands."""
    if _ERROR_FILE not in os.environ:
        return False
    try:
        with Path(os.environ[_ERROR_FILE]).open("xb") as file:
            file.write(message.encode(errors="backslashreplace"))
    except OSError as error:
        return isinstance(error, FileExistsError)
    return True


def _is_lost_peer(error: BaseException) -> bool:
    if isinstance(error, UserError | Stopped):
        return False
    texts = [str(cause) for cause in causes(error) if isinstance(cause, RuntimeError)]
    return any(sign in text and "Timed out" not in text for text in texts for sign in _SIGNS_OF_A_LOST_PEER)


def _is_timeout(error: BaseException) -> bool:
    """gloo's, or that of the store through which a group is set up. NCCL's watchdog ends the process."""
    is_gloos = isinstance(error, RuntimeError) and "Timed out" in str(error) and "gloo" in str(error)
    return is_gloos or type(error).__name__ == "DistStoreError"


class OtherRanks:
    """The ranks that this process starts. Under torchrun or Slurm there are none. Call ``end`` at last."""

    def __init__(self, trainer: "Trainer", memory_advice: Advice) -> None:
        from fulgurite._compat.lightning import adopt_ranks, launches_scripts  # --help imports this file

        self.processes: list[subprocess.Popen] = []
        self.finished = threading.Event()
        self._error_file: Path | None = None
        self._trainer, self._memory_advice = trainer, memory_advice
        if launches_scripts(trainer):
            adopt_ranks(trainer, self._launching)

    @contextmanager
    def explain_failures(self) -> Iterator[None]:
        """Around ``fit`` or ``validate``: give a rank's own failure, not the others' lost connections."""
        rank = self._trainer.global_rank
        try:
            yield
        except BaseException as error:
            self.finished.set()
            if self._trainer.world_size > 1 and _is_lost_peer(error):
                raise self.reason(rank) from None
            if _is_timeout(error):
                raise UserError(
                    f"Rank {rank} has waited too long for another.\n"
                    "If that one is slow and not stuck, raise ddp_timeout_minutes."
                ) from error
            raise
        else:
            self.processes = []
        finally:
            self.end()

    @contextmanager
    def _launching(self, processes: list[subprocess.Popen]) -> Iterator[None]:
        self.processes = processes
        self._error_file = Path(tempfile.gettempdir(), f"fulgurite-{uuid.uuid4().hex}.txt")
        os.environ.update({_PARENT: str(os.getpid()), _ERROR_FILE: str(self._error_file)})
        try:
            yield
        finally:
            del os.environ[_PARENT], os.environ[_ERROR_FILE]
        threading.Thread(target=self._watch, daemon=True).start()

    def reason(self, rank: int) -> BaseException:
        """Why the connection was lost."""
        if signals.received():
            return Stopped(128 + signals.received())
        if _ERROR_FILE in os.environ:
            return Stopped(1)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self.processes and not self._has_failure() and time.monotonic() < deadline:
            time.sleep(0.05)  # a connection closes a little before its process has ended
        if message := self._message():
            return UserError(message)
        statuses = [process.poll() or 0 for process in self.processes]
        for number, status in enumerate(statuses, rank + 1):
            if status < 0 and signal.Signals(-status).name == "SIGKILL":
                return UserError(killed(f"Rank {number}", self._memory_advice))
        if any(statuses):
            return UserError("Another rank has ended. If it gave a reason, that stands above.")
        return UserError(f"Rank {rank} stops because another has ended. See that one's output.")

    def end(self) -> None:
        self.finished.set()
        for process in self.processes:
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        if self._error_file:
            self._error_file.unlink(missing_ok=True)

    def _message(self) -> str:
        file = self._error_file
        return file.read_bytes().decode() if file and file.exists() else ""

    def _has_failure(self) -> bool:
        return bool(self._message()) or any(process.poll() for process in self.processes)

    def _watch(self) -> None:
        """NCCL does not notice a lost rank, so the main thread may never come back to report it."""
        while not self._has_failure():
            if self.finished.wait(_POLL_SECONDS):
                return
        if not self.finished.wait(_GRACE_SECONDS):
            reason = self.reason(0)
            if isinstance(reason, UserError):
                print(f"\nerror: {reason}", file=sys.stderr, flush=True)
            self.end()
            os._exit(reason.status if isinstance(reason, Stopped) else 1)
