"""Write a ``.npy`` file a few rows at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike


@contextmanager
def npy_writer(path: Path, dtype: str, *row_shape: int) -> Iterator[Callable[[ArrayLike], None]]:
    """Give a function that appends rows. The file is a whole array after each call.

    NumPy leaves room in its headers for the first axis to grow.
    """
    count = 0

    def write_header() -> None:
        file.seek(0)
        npy.write_array_header_1_0(
            file, {"descr": dtype, "fortran_order": False, "shape": (count, *row_shape)}
        )
        file.seek(0, os.SEEK_END)  # which also flushes

    def append(rows: ArrayLike) -> None:
        nonlocal count
        block = np.asarray(rows, dtype)
        file.write(block.tobytes())
        count += len(block)
        write_header()

    with path.open("xb") as file:
        write_header()
        yield append
