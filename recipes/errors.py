"""The exceptions that the command line prints without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """A mistake in the user's settings or files. The message names the key or file, and the cure."""


class UnlabelledError(UserError):
    """The photos have no tags at all, as in a competition's test set."""


class Stopped(BaseException):
    """Ends the command with ``status``, and with the words in ``message`` if there are any.

    Lightning would turn a ``KeyboardInterrupt`` into status 1, and a ``SystemExit`` looks like success to it.
    """

    def __init__(self, status: int, message: str = "") -> None:
        super().__init__(message)
        self.status, self.message = status, message


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, with a leading space; empty if none is near."""
    known = list(known)
    same_ending = [other for other in known if other.rpartition(".")[2] == word.rpartition(".")[2]]
    most = [other for other in known if other.endswith(f".max_{word}")]  # trainer.max_epochs for epochs
    nearest = same_ending or most or difflib.get_close_matches(word.lower(), known, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def quote_some(names: Sequence[object], most: int = 8) -> str:
    """The first few names in quotes, and how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name)[:80] for name in names[:most]) + rest
