"""The exceptions that the command line prints without a traceback."""


class UserError(Exception):
    """A mistake in the user's settings or files. The message names the key or file, and the cure."""


class Stopped(BaseException):
    """Ends the command with ``status``, and with the words in ``message`` if there are any.

    Lightning would turn a ``KeyboardInterrupt`` into status 1, and a ``SystemExit`` looks like success to it.
    """

    def __init__(self, status: int, message: str = "") -> None:
        super().__init__(message)
        self.status, self.message = status, message
