"""What a person in a gallery may be called."""

import unicodedata

from ...errors import UserError

UNKNOWN = "unknown"


def checked_name(name: object) -> str:
    """A name in Unicode's composed form, which is how it is typed. macOS gives folders the other."""
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"{name!r} is no name. Give each person's name as text.")
    if name.strip().casefold() == UNKNOWN:
        raise UserError(f"Nobody can be called {name!r}, as strangers are. Rename them, or leave them out.")
    return unicodedata.normalize("NFC", name.strip())
