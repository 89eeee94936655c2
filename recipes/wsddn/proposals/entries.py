"""What every proposal format is read into: a name, and a way to get its boxes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.lfs import refuse_lfs_pointer
from ...errors import UserError

MAX_BOXES = 1_000_000


class Boxes(NamedTuple):
    """One photo's proposals.

    Attributes:
        corners: Continuous and 0-based, with the axes in the file's order: float32 ``[R, 4]``.
        scores: float64 ``[R]``, if the file has any.
        is_confidence: They say from 0 to 1 how likely a box is one whole object, and guide training.
    """

    corners: np.ndarray
    scores: np.ndarray | None = None
    is_confidence: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    """One image of a proposal file.

    Attributes:
        key: What the file calls it: an id, a name or a path.
        source: The file, or the folder that holds a file an image.
        load: Reads its boxes, which only happens for the photos in use.
        order: The format's usual one, ``"xyxy"`` or ``"yxyx"``.
        detected: Whether the boxes are a detector's, which may be few and may jut out of the photo.
        size: The height and width that the file gives the image.
        unnamed: Whether the file is of one image, and its name does not say which.
    """

    key: str
    source: Path
    load: Callable[[], Boxes]
    order: str = "xyxy"
    detected: bool = False
    size: tuple[int, int] | None = None
    unnamed: bool = False


def key_text(value: Any) -> str:
    """An id or name as text. MATLAB's numbers are floats, and its rows of characters are padded."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | str):
        raise ValueError(f"an image is named by a {type(value).__name__}, not by a number or text")
    return str(value).strip()


def as_boxes(corners: Any, scores: Any = None) -> Boxes:
    """Check the shapes, and copy the values into types that do not wrap around as uint16 does."""
    if len(corners) > MAX_BOXES:
        raise ValueError(f"it has more than {MAX_BOXES:,} boxes")
    array = np.array(corners, dtype=np.float32)
    if array.size == 0:
        return Boxes(array.reshape(0, 4))
    if array.ndim > 2 or array.shape[-1] != 4:
        raise ValueError(f"its boxes have the shape {list(array.shape)}, not [boxes, 4]")
    array = array.reshape(-1, 4)
    if scores is None or np.size(scores) == 0:
        return Boxes(array)
    if np.size(scores) != len(array):
        raise ValueError(f"it has {len(array):,} boxes but {np.size(scores):,} scores")
    return Boxes(array, np.array(scores, dtype=np.float64).ravel())


@contextmanager
def reading(path: Path, place: str = "") -> Iterator[None]:
    """Turn a reader's failure into a message. SciPy, HDF5 and zipfile answer damage in dozens of ways."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        refuse_lfs_pointer(path)
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
        raise UserError(
            f"Cannot read the proposals in {path}{place and ', '}{place}: {reason[:200].rstrip('.')}.\n"
            "Mend or replace the file, or make proposals with: fulgurite propose data.root=PATH"
        ) from error
