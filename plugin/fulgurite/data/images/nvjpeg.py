"""NVIDIA's nvJPEG library, through ctypes, which releases the GIL for each call."""

import ctypes
import functools
import importlib
import logging
from contextlib import suppress
from ctypes import c_void_p
from typing import Any

import numpy as np
import torch

from ..._compat.torchvision import bundled_nvjpeg

log = logging.getLogger(__name__)

HARDWARE, GPU_HYBRID = 3, 2  # the backends: the GPU's JPEG engine, and CUDA kernels
_INTERPOLATED_CHROMA = 32  # as libjpeg has it
_INTERLEAVED_RGB = 5


class NvjpegError(RuntimeError):
    """A call gave a status other than success."""


@functools.cache
def library() -> Any:
    """torchvision's copy, or else that of NVIDIA's wheel or toolkit, or None. CUDA is not initialised."""
    for path in bundled_nvjpeg():
        with suppress(OSError):
            return ctypes.CDLL(str(path))
    with suppress(ImportError, OSError, RuntimeError):
        found = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvjpeg")
        return ctypes.CDLL(found.abs_path)
    return None


@functools.cache
def has_gpu() -> bool:
    """Unlike ``torch.cuda.is_available``, this is safe both before a fork and after one."""
    return torch.version.cuda is not None and torch.cuda.device_count() > 0


def is_available() -> bool:
    return has_gpu() and library() is not None


@functools.cache
def warn_if_missing() -> None:
    if has_gpu() and library() is None:
        major = str(torch.version.cuda).partition(".")[0]
        log.warning(
            "nvJPEG is missing, so JPEGs are decoded on the CPU. To decode them on the GPU, run: "
            "pip install cuda-pathfinder %s",
            "nvidia-nvjpeg-cu12" if major == "12" else f"'nvidia-nvjpeg=={major}.*'",
        )


def _call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        raise NvjpegError(f"{function} gave status {status}")


def create_handle(backends: tuple[int, ...]) -> c_void_p:
    """Open the first of ``backends`` that the current device has. Threads may share the handle."""
    if library() is None:
        raise NvjpegError("nvJPEG is missing")
    handle = c_void_p()
    try:
        _call("nvjpegCreateEx", backends[0], None, None, _INTERPOLATED_CHROMA, ctypes.byref(handle))
    except NvjpegError:
        if len(backends) == 1:
            raise
        return create_handle(backends[1:])
    return handle


class BatchDecoder:
    """One thread's decoding state. It lasts as long as the process."""

    def __init__(self, handle: c_void_p) -> None:
        self._handle, self._state = handle, c_void_p()
        self._ready_for = 0  # files in a call
        self._arguments: list[np.ndarray] = []
        _call("nvjpegJpegStateCreate", handle, ctypes.byref(self._state))

    def decode(
        self, files: np.ndarray, lengths: np.ndarray, outputs: np.ndarray, widths: np.ndarray, stream: int
    ) -> None:
        """Start to decode the files at host addresses to RGB ``[H, W, 3]`` at device addresses.

        The JPEG engine writes at once, whatever else is queued on ``stream``. Wait for that stream before
        freeing the files or calling again.
        """
        images = np.zeros((len(files), 8), np.uint64)  # nvjpegImage_t: four channels, and their pitches
        images[:, 0], images[:, 4] = outputs, 3 * widths
        self._arguments = [files.astype(np.uint64), lengths.astype(np.uint64), images]
        ready_for, self._ready_for = self._ready_for, 0  # a failure spoils the state
        if ready_for != len(files):
            _call("nvjpegDecodeBatchedInitialize", self._handle, self._state, len(files), 1, _INTERLEAVED_RGB)
        pointers = (c_void_p(array.ctypes.data) for array in self._arguments)
        _call("nvjpegDecodeBatched", self._handle, self._state, *pointers, c_void_p(stream))
        self._ready_for = len(files)
