"""Random access to the encoded images of an indexed ``.rec``."""

import functools
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

import numpy as np
import torch

from .errors import DamagedRecordError
from .frames import MAX_RECORD_BYTES, label_problem, unpack
from .headers import read_ahead, read_at
from .index import Index


class RecordReader:
    """Reads images by their position in ``index``.

    A few arrays hold it all. Forked workers share them as they are, and others through shared memory.

    Attributes:
        rec: The file.
        keys: Each image's record, int64 ``[N]``, rising.
        class_labels: The labels that occur in the file, int64 ``[C]``, rising.
        labels: The position of each image's label in ``class_labels``, int64 ``[N]``.
    """

    def __init__(self, rec: Path, index: Index) -> None:
        self.rec, self.keys, self._starts, self._lengths = rec, index.keys, index.starts, index.lengths
        present = np.zeros(index.labels.max(initial=0) + 1, bool)
        present[index.labels] = True
        self.class_labels, self.labels = np.flatnonzero(present), (present.cumsum() - 1)[index.labels]

    def __len__(self) -> int:
        return len(self.labels)

    def label(self, index: int) -> int:
        """The label as the file has it."""
        return self.class_labels.item(self.labels.item(index))

    def encoded(self, index: int) -> bytes:
        """The image as it is stored. Raises ``DamagedRecordError`` or ``OSError``."""
        if (length := self._lengths.item(index)) > MAX_RECORD_BYTES:
            raise DamagedRecordError(f"it takes over {MAX_RECORD_BYTES >> 20} MiB")
        record = unpack(read_at(self._file, self._starts.item(index), length))
        if record.label != (expected := self.label(index)):
            raise DamagedRecordError(
                label_problem(record.label)
                or f"its label is {record.label:.0f}, but its identity's is {expected}"
            )
        return record.image

    def prefetch(self, indices: Sequence[int]) -> None:
        """Tell the disk that these images are read next."""
        spans = zip(self._starts[list(indices)].tolist(), self._lengths[list(indices)].tolist(), strict=True)
        with suppress(OSError):  # reading says what is wrong
            read_ahead(self._file, spans)

    def select(self, mask: np.ndarray) -> Self:
        """The images where ``mask`` ``[N]`` is true."""
        labels = self.class_labels.astype(np.int32)[self.labels[mask]]
        return type(self)(self.rec, Index(self.keys[mask], self._starts[mask], self._lengths[mask], labels))

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = self.rec.open("rb", buffering=0)
        weakref.finalize(self, file.close)
        return file

    @functools.cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        """Torch sends a tensor to other processes by moving it to shared memory, once for all of them."""
        arrays = ("keys", "_starts", "_lengths", "class_labels", "labels")
        return {name: torch.from_numpy(getattr(self, name)) for name in arrays}

    def __getstate__(self) -> tuple[Path, dict[str, torch.Tensor]]:
        return self.rec, self._tensors

    def __setstate__(self, state: tuple[Path, dict[str, torch.Tensor]]) -> None:
        self.rec, tensors = state
        vars(self).update({name: tensor.numpy() for name, tensor in tensors.items()})
