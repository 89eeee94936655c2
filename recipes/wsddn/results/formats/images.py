"""Copy photos into one folder, such that any program sees the pixels that the boxes are in.

They are never linked: some trainers repair a JPEG in place, which would alter the user's original.
"""

import os
import re
import shutil
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from PIL import Image, UnidentifiedImageError

from fulgurite.data.images.decode import decode_upright, exif_orientation
from fulgurite.data.images.rgb8 import needs_opencv

from ...photos import Photo

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_MAX_BYTES = 200  # of a stem, which keeps its end
# What would hide a file, or break a line of a list or an XML file.
_UNFIT = re.compile(r'[\x00-\x1f\x85\\\u2028\u2029\ud800-\udfff\ufffe\uffff]|^[\s.,;|"]|^#(?= |$)|[\s,;|"]$')


def copy_names(photos: Sequence[Photo]) -> dict[Photo, PurePosixPath]:
    """A file name for each photo, with a suffix of JPEG or PNG. No two stems are equal in any letter case.

    It is the photo's own if that will do, else its path as in ``cats__001.jpg``, and for ``a.png`` beside
    ``a.jpg`` it is ``a.png.png``.
    """
    choices = list(map(_stems, photos))
    counts = [Counter(map(_key, level)) for level in zip(*choices, strict=True)]
    names, taken = {}, set()
    for photo, stems in zip(photos, choices, strict=True):
        unique = (stem for stem, count in zip(stems, counts, strict=True) if count[_key(stem)] == 1)
        stem = wanted = next(unique, stems[-1])
        number = 1
        while _key(stem) in taken:
            stem = f"{wanted}-{(number := number + 1)}"
        taken.add(_key(stem))
        suffix = photo.path.suffix if photo.path.suffix.lower() in _FORMATS else ".jpg"
        names[photo] = PurePosixPath(stem + suffix)
    return names


def _stems(photo: Photo) -> list[str]:
    name = PurePosixPath(photo.name)
    path = "".join(f"{part}__" for part in name.parent.parts if part not in ("/", "..")) + name.stem
    stems = (name.stem, path, path if name.suffix == ".jpg" else path + name.suffix)
    return [_UNFIT.sub("_", os.fsdecode(os.fsencode(stem)[-_MAX_BYTES:])) for stem in stems]


def _key(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()


def copy_image(photo: Photo, paths: Sequence[Path]) -> None:
    """Write the photo to each path, in its suffix's format. Raises ``UnreadableImageError``.

    A file that all programs show alike is copied as it is. Any other is saved upright, as 8-bit RGB.
    """
    written: dict[str, Path] = {}
    for path in paths:
        kind = _FORMATS[path.suffix.lower()]
        if kind in written or _is_plain(photo.path, kind):
            shutil.copyfile(written.get(kind, photo.path), path)
        else:
            image = decode_upright(photo.path)
            image.info.clear()
            image.save(path, kind, quality=95, compress_level=1)
        written[kind] = path


def _is_plain(file: Path, kind: str) -> bool:
    if exif_orientation(file) != 1:
        return False
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=[kind]) as image:
            return image.mode in ("RGB", "L") and not (image.has_transparency_data or needs_opencv(image))
    except UnidentifiedImageError:
        return False
