"""nvJPEG and the CUDA around it, played by Pillow on the CPU through the same raw pointers."""

import contextlib
import ctypes
import io
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from fulgurite.data.images import ahead, nvjpeg

NOT_INITIALIZED, NOT_SUPPORTED, ARCH_MISMATCH = 1, 4, 7


class Library:
    def __init__(self):
        self.backends, self.backend, self.states = {nvjpeg.HARDWARE, nvjpeg.GPU_HYBRID}, None, []

    def nvjpegCreateEx(self, backend, device_allocator, pinned_allocator, flags, handle):
        self.backend = backend
        return 0 if backend in self.backends else ARCH_MISMATCH

    def nvjpegJpegStateCreate(self, handle, state):
        self.states.append(own := SimpleNamespace(count=0))
        state._obj.value = [other is own for other in self.states].index(True) + 1
        return 0

    def nvjpegDecodeBatchedInitialize(self, handle, state, count, threads, output_format):
        self.states[state.value - 1].count = count
        return 0

    def nvjpegDecodeBatched(self, handle, state, files, lengths, images, stream):
        state = self.states[state.value - 1]
        count, state.count = state.count, 0
        if not count:
            return NOT_INITIALIZED
        files, lengths = ((ctypes.c_size_t * count).from_address(array.value) for array in (files, lengths))
        images = (ctypes.c_size_t * 8 * count).from_address(images.value)
        for file, length, output in zip(files, lengths, images, strict=True):
            try:
                image = Image.open(io.BytesIO(ctypes.string_at(file, length)))
            except OSError:
                return NOT_SUPPORTED
            if image.mode == "CMYK":
                return NOT_SUPPORTED
            for y, row in enumerate(np.asarray(image.convert("RGB"))):
                ctypes.memmove(output[0] + y * output[4], row.tobytes(), row.size)
        state.count = count
        return 0


def install(monkeypatch):
    """From now on the CPU has a pool of decoders."""
    library, nothing = Library(), lambda *_, **__: None
    cuda = {
        "Stream": lambda *_, **__: SimpleNamespace(cuda_stream=0, wait_stream=nothing, query=nothing),
        "Event": lambda **_: SimpleNamespace(record=nothing, synchronize=nothing),
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "set_device": nothing,
        "current_stream": nothing,
        "is_available": lambda: False,
        "get_device_capability": lambda _: (9, 0),
        "get_device_properties": lambda _: SimpleNamespace(total_memory=2**36),
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "record_stream", nothing)
    monkeypatch.setattr(nvjpeg, "library", lambda: library)
    monkeypatch.setattr(nvjpeg, "has_gpu", lambda: True)
    monkeypatch.setattr(ahead, "DEVICE_TYPE", "cpu")
    return library
