"""Read a downloaded pickle of plain values and NumPy arrays, without calling anything that it names.

Allowing NumPy's own constructors would not do: they allocate whatever shape they are given, and a forged
dtype makes them take bytes for pointers. Each allowed name therefore leads to a checked stand-in. The
unpickler is the standard library's Python one, as the C one sizes its buffers by the file's word.
"""

import math
import mmap
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from ..errors import UserError
from .lfs import refuse_lfs_pointer

MAX_BYTES = 16 * 2**30
_MAX_GROWTH = 4  # an honest file's bytes are copied twice: from text to bytes, and into an array
_NUMPY_CORE = re.compile(r"^numpy\._?core\.(multiarray|numeric)$")


class _ForbiddenError(Exception):
    """The message is what the pickle asked for."""


def load_pickle(path: Path) -> Any:
    """Load a pickle of lists, tuples, dicts, numbers, strings and arrays. Python 2's ``str`` is bytes.

    Raises:
        UserError: The file is damaged, is larger than ``MAX_BYTES``, or holds any other kind of object.
    """
    refuse_lfs_pointer(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(
                f"{path} is larger than {MAX_BYTES // 2**30} GiB, the limit for a pickle. Split it."
            )
        # Unlike a file, a map answers a read past its end without first making room for it.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Unpickler(data).load()
    except UserError:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
    except _ForbiddenError as error:
        raise UserError(
            f"{path} asks for {str(error)[:100]!r}, so it was not loaded: a pickle can run any code.\n"
            "Save it again with only lists, dicts, numbers, strings and NumPy arrays."
        ) from None
    except Exception as error:  # damage shows as nearly any exception
        raise UserError(
            f"{path} is cut short, damaged or not a pickle. Download or save it again."
        ) from error


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, data: mmap.mmap) -> None:
        def whole_line() -> bytes:  # or a name that is cut short would be taken for a forbidden one
            if not (line := data.readline()).endswith(b"\n"):
                raise EOFError
            return line

        super().__init__(SimpleNamespace(read=data.read, readline=whole_line), encoding="bytes")
        self._allowance = _MAX_GROWTH * len(data)
        self._allowed: dict[str, object] = {
            "_codecs.encode": self._encode,
            "__builtin__.bytes": lambda: b"",  # how protocols 0 to 2 spell the data of an empty array
            "builtins.bytes": lambda: b"",
            "numpy.ndarray": None,  # only ever an argument of _reconstruct
            "numpy.dtype": _dtype,
            "numpy.core._reconstruct": lambda *_: np.empty(0),
            "numpy.core.scalar": self._scalar,
            "numpy.core._frombuffer": _from_buffer,
        }

    def find_class(self, module: str, name: str) -> Any:
        if (key := f"{_NUMPY_CORE.sub('numpy.core', module)}.{name}") not in self._allowed:
            raise _ForbiddenError(f"{module}.{name}")
        return self._allowed[key]

    def _spend(self, size: int) -> None:
        """Keep a small file from filling the memory with copies of one string."""
        self._allowance -= size
        if self._allowance < 0:
            raise _ForbiddenError("many times its size in memory")

    def _encode(self, text: str, _encoding: str) -> bytes:
        self._spend(len(text))
        return text.encode("latin1")

    def _scalar(self, dtype: np.dtype, data: bytes) -> object:
        self._spend(len(data))
        return _from_buffer(data, dtype, (), "C")[()] if data else dtype.type()

    def _load_bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _load_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, np.dtype):  # of its state, only the byte order is not given by its name
            own: Any = target.__reduce__()[2]
            target.__setstate__((own[0], state[1], *own[2:]))  # type: ignore[attr-defined]
        elif isinstance(target, np.ndarray):
            shape, dtype, fortran, data = state[-4:]
            count = math.prod(map(int, shape))
            if len(data) != (count if dtype.hasobject else count * dtype.itemsize):
                raise ValueError("an array's shape does not fit its data")
            self._spend(len(data))
            target.__setstate__((1, shape, dtype, fortran, data))
        else:
            raise _ForbiddenError(f"a change to a {type(target).__name__}")

    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray
    dispatch[pickle.BUILD[0]] = _load_state


def _dtype(code: str | bytes, *_: object) -> np.dtype:
    code = code.decode("ascii") if isinstance(code, bytes) else code
    if not re.fullmatch(r"[biufSUO]\d{1,9}", code):
        raise _ForbiddenError(f"an array of type {code}")
    return np.dtype("O" if code[0] == "O" else code, copy=True)


def _from_buffer(
    data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any, axes: tuple[int, ...] | None = None
) -> np.ndarray:
    if not isinstance(data, bytes | bytearray | memoryview) or not isinstance(dtype, np.dtype):
        raise ValueError("an array's data are not bytes")
    flat = np.frombuffer(data, dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)
