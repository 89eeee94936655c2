"""The one exception that the command line prints without a traceback."""


class UserError(Exception):
    """A mistake in the user's settings or files. The message names the key or file, and the cure."""
