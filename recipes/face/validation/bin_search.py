"""Find the verification ``.bin`` files: those that ``data.bins`` names, or those beside the data."""

import io
import logging
import os
import re
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

from fulgurite.data.images.decode import UnreadableImageError, decode_upright
from fulgurite.data.recordio.paths import is_rec

from ...data.lfs import refuse_lfs_pointer
from ...data.sources.layouts import existing_path
from ...data.sources.listing import visible_entries
from ...errors import UserError
from .bins import Bin, ForeignBinError, read_bin

log = logging.getLogger(__name__)

_IMAGE_MARKS = re.compile(rb"\xff\xd8\xff|JFIF|IHDR")  # the last two survive a pickle's escapes


class Origin(Enum):
    NAMED = "by data.bins"
    INSIDE = "in the data's folder"
    ABOVE = "in the folder above it"


def named_bins(setting: str | Sequence[str], root: Path | None) -> list[tuple[Path, Origin]]:
    """The files of a path, of a folder, or of a list of those. A file may go by its name in ``root``.

    The command line takes a path as it is typed, so its ``[a.bin,b.bin]`` comes as one name in a folder.
    """
    if isinstance(setting, str):
        listed = None if os.access(setting, os.F_OK) else re.fullmatch(r"(.*[/\\]|)\[(.*)\]", setting)
        if listed:
            names = filter(None, (name.strip(" '\"") for name in listed[2].split(",")))
            setting = [str(Path(listed[1], os.path.expanduser(name))) for name in names]  # noqa: PTH111
        elif "," in Path(setting).name and not os.access(setting, os.F_OK):
            raise UserError(f"{setting} does not exist. Write several files as data.bins=[a.bin,b.bin].")
        else:
            setting = [setting]
    found: dict[Path, Origin] = {}
    for path in (existing_path(_in_root(value, root), "data.bins") for value in setting):
        if not path.is_dir():
            found[path] = Origin.NAMED
        elif not any(map(_starts_with_an_image, files := _bins_in(path))):
            for file in files:
                refuse_lfs_pointer(file)
            raise UserError(f"data.bins={path} holds no verification .bin file. Give one, or its folder.")
        else:
            found = dict.fromkeys(files, Origin.INSIDE) | found
    return sorted(found.items(), key=lambda item: item[0])


def _in_root(value: str, root: Path | None) -> str:
    """Such as ``lfw``, which is how arcface_torch's ``val_targets`` names them."""
    is_bare = Path(value).absolute().parent == Path.cwd() and not os.access(value, os.F_OK)
    files = _bins_in(root if root.is_dir() else root.parent) if root and is_bare else []
    return next((str(file) for file in files if Path(value).name in (file.name, file.stem)), value)


def bins_beside(root: Path) -> list[tuple[Path, Origin]]:
    """Those in ``root``, or in its folder if it is a file. Failing these, a folder's own neighbours."""
    inside = _bins_in(root if root.is_dir() else root.parent)
    if not (root.is_dir() or is_rec(root.name)):  # a list may lie among anything
        return [(file, Origin.ABOVE) for file in inside]
    found = [(file, Origin.INSIDE) for file in inside]
    if root.is_dir() and not any(map(_starts_with_an_image, inside)) and os.access(root.parent, os.R_OK):
        found += [(file, Origin.ABOVE) for file in _bins_in(root.parent) if _starts_with_an_image(file)]
    return found


def read_found(file: Path, origin: Origin) -> Bin | None:
    """Read a ``.bin``, or give None for a stray file. A damaged set among the data is refused."""
    try:
        content = read_bin(file)
        if origin is Origin.ABOVE:
            _require_usable(content)
        return content
    except UserError as error:
        if origin is Origin.NAMED:
            raise
        if not file.stat().st_size:
            log.warning("Not verifying on %s, which is empty. Copy it again.", file)
        elif isinstance(error, ForeignBinError):
            log.info("Leaving out %s, which is no verification set.", file)
        elif origin is Origin.INSIDE and _starts_with_an_image(file):
            raise UserError(f"{error}\nOr choose the files to verify on: data.bins=[a.bin,b.bin]") from None
        else:
            log.warning("Not verifying on it: %s", str(error).splitlines()[0])
    return None


def _require_usable(content: Bin) -> None:
    """Find now what would stop the run later, once the file is one of its sets."""
    images = content.images
    if content.same.all() or not content.same.any():
        raise UserError(f"{images.file} does not hold both same and different pairs.")
    for index in range(len(images)):
        try:
            decode_upright(io.BytesIO(images.encoded(index)))
        except UnreadableImageError as error:
            raise UserError(f"{images.path(index)}: {error}.") from None


def _bins_in(folder: Path) -> list[Path]:
    named = (Path(entry) for entry in visible_entries(folder) if entry.name.lower().endswith(".bin"))
    return [path for path in named if path.is_file()]


def _starts_with_an_image(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return bool(_IMAGE_MARKS.search(stream.read(1024)))
    except OSError:
        return False
