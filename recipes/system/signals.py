"""Handle Ctrl-C, SIGTERM and SIGUSR1: they end a command at once, unless it has asked for time to save."""

import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ..errors import Stopped

SIGNALS = (signal.SIGINT, signal.SIGTERM, *([signal.SIGUSR1] if os.name == "posix" else []))
_ECHO_SECONDS = 0.5  # launchers pass on a Ctrl-C that the terminal has already delivered


@dataclass
class _State:
    owner: int = field(default_factory=os.getpid)
    number: int = 0  # of the first signal
    since: float = 0.0
    has_raised: bool = False
    instead: Callable[[int], None] | None = None  # of raising; see defer()
    until_repeated: bool = True


_state = _State()


@contextmanager
def handled() -> Iterator[None]:
    """Within the block, the signals raise :class:`Stopped` with the shell's status for them."""
    global _state
    _state = _State()
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, _handle) for number in SIGNALS if is_main}
    try:
        yield
    finally:
        _state = _State()
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def defer(instead: Callable[[int], None], *, until_repeated: bool = True) -> None:
    """From now on a signal calls ``instead``, and the caller is to poll :func:`received`.

    With ``until_repeated``, a second Ctrl-C still raises. A second SIGTERM never does: schedulers repeat it.
    """
    _state.instead, _state.until_repeated = instead, until_repeated
    _block_signals_in_forks()


def received() -> int:
    """The number of the first signal so far, or 0."""
    return _state.number


def has_raised() -> bool:
    """Whether a signal has raised in the middle of something, which may have failed in its own way."""
    return _state.has_raised


def say(words: str) -> None:
    """Print to stderr, safely in a handler and after Ctrl-C has ended the ``tee`` that was reading."""
    with suppress(OSError):
        os.write(2, f"\n{words}\n".encode())


def _handle(number: int, _frame: object) -> None:
    if os.getpid() != _state.owner:  # a forked worker, which its parent will end
        return
    is_first, now = not _state.number, time.monotonic()
    if is_first:
        _state.number, _state.since = number, now
    is_repeated = number == signal.SIGINT and now - _state.since > _ECHO_SECONDS
    if _state.instead and (is_first or not _state.until_repeated):
        _state.instead(number)
    elif is_first or is_repeated:
        _state.has_raised = True
        raise Stopped(128 + _state.number)


def block_signals_in_worker(_worker: int = 0) -> None:
    """Keep a loader's worker alive through signals to the whole job, so that the step in hand can end.

    Ignoring SIGTERM would not do, as that is also how the parent ends a worker.
    """
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        threading.Thread(target=_exit_on_parents_sigterm, daemon=True).start()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _exit_on_parents_sigterm() -> None:
    while True:
        sent = signal.sigwaitinfo(SIGNALS)
        parent = multiprocessing.parent_process()  # under a fork server, not the system's
        if sent.si_signo == signal.SIGTERM and sent.si_pid in (os.getppid(), parent and parent.pid):
            os._exit(0)


@functools.cache
def _block_signals_in_forks() -> None:
    """A forked worker blocks them from its first instant, and not only once its loader has set it up."""
    if not hasattr(signal, "sigwaitinfo"):
        return

    def while_deferring(action: Callable[[], object]) -> Callable[[], object]:
        return lambda: _state.instead and action()

    os.register_at_fork(
        before=while_deferring(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)),
        after_in_parent=while_deferring(lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)),
        after_in_child=while_deferring(block_signals_in_worker),
    )
