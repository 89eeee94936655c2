"""The images of a ``.rec``, as any other labelled set."""

import functools
import io
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fulgurite.data.recordio.errors import DamagedRecordError
from fulgurite.data.recordio.reader import RecordReader

from ....settings import Fit
from ...images.decode import UnreadableImageError, decode_image
from ..files import ImageFiles


class RecordImages(RecordReader, ImageFiles):
    """Images named like ``train.rec, record 17``, in classes named by their labels."""

    names_are_indices = True

    @functools.cached_property
    def folder(self) -> Path:  # type: ignore[override]
        return self.rec.parent

    @functools.cached_property
    def class_names(self) -> list[str]:  # type: ignore[override]
        return list(map(str, self.class_labels.tolist()))

    @property
    def packed_in(self) -> Path:
        return self.rec

    def name(self, index: int) -> str:
        return f"{self.rec.name}, record {self.keys[index]}"

    def named(self, names: Iterable[str]) -> np.ndarray:
        matches = (re.fullmatch(r".*, record (\d{1,18})", name) for name in names)
        return np.isin(self.keys, [int(match[1]) for match in matches if match])

    def encoded(self, index: int) -> bytes:
        try:
            return super().encoded(index)
        except DamagedRecordError as error:
            raise UnreadableImageError(str(error)) from None
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        return decode_image(io.BytesIO(self.encoded(index)), size, fit)
