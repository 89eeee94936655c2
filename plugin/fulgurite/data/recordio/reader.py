"""The images of a ``.rec``, as any other labelled set."""

import functools
import io
import re
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ....settings import Fit
from ...images.decode import UnreadableImageError, decode_image
from ..files import ImageFiles
from .frames import MAX_RECORD_BYTES, label_fault, unpack
from .headers import read_ahead, read_at
from .index import Index


class RecordImages(ImageFiles):
    """Images named like ``train.rec, record 17``, in classes named by their labels.

    A few arrays hold it all. Forked workers share them as they are, and others through shared memory.

    Attributes:
        rec: The file.
        keys: Each image's record, int64 ``[N]``, rising.
    """

    def __init__(self, rec: Path, index: Index) -> None:
        self.rec, self.folder = rec, rec.parent
        self.keys, self._starts, self._lengths = index.keys, index.starts, index.lengths
        present = np.zeros(index.labels.max(initial=0) + 1, bool)
        present[index.labels] = True
        self._numbers, self.labels = np.flatnonzero(present), (present.cumsum() - 1)[index.labels]

    @functools.cached_property
    def class_names(self) -> list[str]:  # type: ignore[override]
        return list(map(str, self._numbers.tolist()))

    @property
    def packed_in(self) -> Path:
        return self.rec

    def name(self, index: int) -> str:
        return f"{self.rec.name}, record {self.keys[index]}"

    def named(self, names: Iterable[str]) -> np.ndarray:
        matches = (re.fullmatch(r".*, record (\d{1,18})", name) for name in names)
        return np.isin(self.keys, [int(match[1]) for match in matches if match])

    def encoded(self, index: int) -> bytes:
        if (length := self._lengths.item(index)) > MAX_RECORD_BYTES:
            raise UnreadableImageError(f"it takes over {MAX_RECORD_BYTES >> 20} MiB")
        try:
            record = unpack(read_at(self._file, self._starts.item(index), length))
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None
        if record.label != (number := self._numbers.item(self.labels.item(index))):
            raise UnreadableImageError(
                label_fault(record.label)
                or f"its label is {record.label:.0f}, but its identity's is {number}"
            )
        return record.image

    def prefetch(self, indices: Sequence[int]) -> None:
        spans = zip(self._starts[list(indices)].tolist(), self._lengths[list(indices)].tolist(), strict=True)
        with suppress(OSError):  # reading says what is wrong
            read_ahead(self._file, spans)

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        return decode_image(io.BytesIO(self.encoded(index)), size, fit)

    def select(self, mask: np.ndarray) -> "RecordImages":
        labels = self._numbers.astype(np.int32)[self.labels[mask]]
        return RecordImages(self.rec, Index(self.keys[mask], self._starts[mask], self._lengths[mask], labels))

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = self.rec.open("rb", buffering=0)
        weakref.finalize(self, file.close)
        return file

    @functools.cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        """Torch sends a tensor to other processes by moving it to shared memory, once for all of them."""
        arrays = ("keys", "_starts", "_lengths", "_numbers", "labels")
        return {name: torch.from_numpy(getattr(self, name)) for name in arrays}

    def __getstate__(self) -> tuple[Path, dict[str, torch.Tensor]]:
        return self.rec, self._tensors

    def __setstate__(self, state: tuple[Path, dict[str, Any]]) -> None:
        self.rec, self.folder = state[0], state[0].parent
        vars(self).update({name: tensor.numpy() for name, tensor in state[1].items()})
