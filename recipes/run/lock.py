"""One process at a time writes to a run's folder.

The lock is the system's, so it ends with its process however that ends. It is a POSIX record lock: unlike
``flock``, it does not pass to forked loader workers, which can outlive a killed run.
"""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import UserError
from .folder import writable

log = logging.getLogger(__name__)

LOCK = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for the block, or refuse if another process does."""
    path = folder / LOCK
    with writable(folder):
        descriptor = _acquire(path)
    if descriptor is None:
        raise UserError(
            f"The run in {folder} is still going, in another process.\n"
            "End that one first, or give another output_dir to branch off from its checkpoint."
        )
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


if sys.platform == "win32":

    def _acquire(path: Path) -> int | None:
        """Windows deletes a temporary file as its process ends."""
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
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(descriptor)
                    return None
                # Lustre mounted with noflock, say. Refusing would leave no way to train there.
                log.warning(
                    "The file system of %s has no locks. Resume this run only once it has ended.", path.parent
                )
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
            os.close(descriptor)  # its holder deleted the file between our open and our lock
