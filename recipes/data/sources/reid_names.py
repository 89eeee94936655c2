"""Images named by identity and camera, as Market-1501's ``0002_c1s1_000451_03.jpg`` is."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from fulgurite.data.images.formats import IMAGE_SUFFIXES

from ...errors import UserError
from .files import ImageFiles

log = logging.getLogger(__name__)

REID_NAME = re.compile(r"(-1|\d+)_c(\d+)", re.IGNORECASE)
_JUNK = "-1"
_CAMERA_NAMES = (
    re.compile(r"[^_]+_c(?:am)?(\d+)(?:s\d+)?[-_. ]", re.IGNORECASE),  # Market-1501, DukeMTMC, VeRi
    re.compile(r"[-\d]{4}C(\d+)T\d+F\d+"),  # MARS
    re.compile(r"\d{4}_\d{3}_(\d\d)_\d{4}[a-z]+_"),  # MSMT17
    re.compile(r"(?:-1|\d+)_c(\d+)", re.IGNORECASE),
)


def camera_of(name: str) -> int | None:
    """The camera in a file's name, in whichever folder it lies."""
    matches = (form.match(name.rpartition("/")[2]) for form in _CAMERA_NAMES)
    return next((int(match[1]) for match in matches if match), None)


def is_junk(name: str) -> bool:
    """Market-1501 and MARS give identity -1 to boxes that count neither as right nor as wrong."""
    return name.rpartition("/")[2].startswith((f"{_JUNK}_", f"00{_JUNK}C"))


def named_by_identity(folder: Path, names: Iterable[str]) -> ImageFiles | None:
    """The images among ``names``, or None if none is named so."""
    images = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]
    if not (named := [found for found in map(REID_NAME.match, images) if found]):
        return None
    if len(named) < len(images):
        odd = next(name for name in images if not REID_NAME.match(name))
        raise UserError(f"{folder / odd} is not named like {named[0].string}. Rename or remove it.")
    log.info("Taking identities from the names in %s.", folder)
    return ImageFiles(folder, ((found.string, str(int(found[1]))) for found in named if found[1] != _JUNK))
