"""Lock a run's folder, so that one process at a time writes to it.

The lock is the system's, so it ends with its process however that ends. It is a POSIX record lock: unlike
``flock``, it does not pass to forked loader workers, which can outlive a killed run.

Some file systems have no locks, or keep each machine's to itself. So the holder also writes its machine's
name in the file and keeps touching that. A process that cannot rely on the lock looks for this heartbeat.
"""

import errno
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import UserError
from .output_folder import writable

LOCK = ".lock"
_HEARTBEAT_SECONDS = 2.0
_MISSED_HEARTBEATS = 10  # after which the holder is taken to have been killed


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for the block, or refuse if another process does."""
    refusal = (
        f"The run in {folder} is still going, in another process.\n"
        "End that one first, or give another output_dir to branch off from its checkpoint."
    )
    with ExitStack() as stack:
        with writable(folder):
            stack.enter_context(holding(folder / LOCK, refusal))
        yield


@contextmanager
def holding(path: Path, refusal: str) -> Iterator[None]:
    """Hold the lock file ``path`` for the block, or refuse in these words if another process does."""
    descriptor = None if _has_heartbeat(path, unless_from=_host()) else _acquire(path)
    if descriptor is None:
        raise UserError(refusal)
    ended = threading.Event()
    try:
        with suppress(OSError):  # a full disk is reported by the files that matter
            os.ftruncate(descriptor, 0)
            os.write(descriptor, _host())
            os.fsync(descriptor)
        threading.Thread(target=_send_heartbeats, args=(path, ended), daemon=True).start()
        yield
    finally:
        ended.set()
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def _host() -> bytes:
    return os.fsencode(socket.gethostname())


def _send_heartbeats(path: Path, ended: threading.Event) -> None:
    while not ended.wait(_HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(path)


def _has_heartbeat(path: Path, unless_from: bytes = b"") -> bool:
    """Whether a holder is touching the file. Reading it would end a lock that this process has on it."""
    try:
        host, _ = first = _last_heartbeat(path)
        for _ in range(_MISSED_HEARTBEATS if host not in (b"", unless_from) else 0):
            time.sleep(_HEARTBEAT_SECONDS)
            if _last_heartbeat(path) != first:
                return True
    except OSError:  # no holder, or one that has just left
        pass
    return False


def _last_heartbeat(path: Path) -> tuple[bytes, int]:
    """The holder's machine and the time by its clock. Opening the file gets past NFS's cached times."""
    with path.open("rb") as file:
        return file.read(), os.fstat(file.fileno()).st_mtime_ns


if sys.platform == "win32":

    def _acquire(path: Path) -> int | None:
        """Create the lock as a temporary file, which Windows deletes as its process ends."""
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except FileExistsError:
            return None

else:
    import fcntl

    def _acquire(path: Path) -> int | None:
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Any other error says that there are no locks, as on Lustre mounted with noflock.
                if error.errno in (errno.EACCES, errno.EAGAIN) or _has_heartbeat(path):
                    os.close(descriptor)
                    return None
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
            os.close(descriptor)  # its holder deleted the file between our open and our lock
