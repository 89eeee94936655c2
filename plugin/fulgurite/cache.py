"""NumPy arrays that were slow to compute, kept in the user's cache folder."""

import logging
import os
import uuid
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

log = logging.getLogger(__name__)


class UserCache:
    """A folder of ``.npy`` and ``.npz`` files under ``$XDG_CACHE_HOME/fulgurite``.

    Files appear by renaming, so any number of processes may share it and be killed at any moment.
    A full or read-only folder costs the next run its head start, and this run nothing.

    Args:
        subfolder: The folder's own name, such as ``"records"``.
        contents: What it holds, for the one message that says that it cannot be written.
        log_level: Of that message.
    """

    def __init__(self, subfolder: str, contents: str, log_level: int = logging.WARNING) -> None:
        self.folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fulgurite", subfolder)
        self._contents, self._log_level, self._warned = contents, log_level, False

    def load(self, name: str | Path) -> Any:
        """The array or dict of arrays that was saved as ``name``; None if it is missing or damaged."""
        try:
            with (self.folder / name).open("rb") as file:
                saved = np.load(file)
                return saved if isinstance(saved, np.ndarray) else dict(saved)
        except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile):
            return None

    def save(self, name: str | Path, value: np.ndarray | Mapping[str, Any]) -> None:
        path = self.folder / name
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                if isinstance(value, np.ndarray):
                    np.save(file, value)
                else:
                    np.savez(file, **value)
            partial.replace(path)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            if not self._warned:
                self._warned = True
                message = "Cannot keep %s in %s: %s. Set XDG_CACHE_HOME to another folder."
                log.log(self._log_level, message, self._contents, self.folder, error.strerror)
