"""Decode a chunk on a GPU, from a thread and a stream that are not the training loop's."""

import functools
import itertools
import logging
from ctypes import c_void_p

import numpy as np
import torch
from torch import Tensor

from . import nvjpeg
from .chunks import FOR_CPU, FOR_GPU, PIXELS, Chunk
from .decode import QUARTER_TURNS

log = logging.getLogger(__name__)

_FLIPS = {2: [1], 3: [0, 1], 4: [0], 5: [], 6: [0], 7: [0, 1], 8: [1]}  # by EXIF tag, before any transposing
_UNWRITTEN = (1, 254, 3)  # a colour that marks each image's last pixel until nvJPEG writes it
_SIZE_STEP = 32 * 2**20  # large outputs come in few sizes, so that torch's cache serves them
_SKIPS_IMAGES = 12  # the compute capability of RTX 50 cards, whose JPEG engine is reported to


def backends(device: torch.device) -> tuple[int, ...]:
    if torch.cuda.get_device_capability(device)[0] == _SKIPS_IMAGES:
        return (nvjpeg.GPU_HYBRID,)
    return nvjpeg.HARDWARE, nvjpeg.GPU_HYBRID


class DeviceResources:
    """What the decoding threads of one GPU share."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Outputs are allocated on a stream that runs nothing. torch then hands out only memory that nothing
        # queued still uses, as the JPEG engine needs, and all threads draw on one cache.
        self.memory_stream = torch.cuda.Stream(device, priority=-1)
        self.handle: c_void_p | None = None
        try:
            with torch.cuda.device(device):
                self.memory_stream.query()  # gives a new thread the context that the JPEG engine asks for
                self.handle = nvjpeg.create_handle(backends(device))
        except nvjpeg.NvjpegError as error:
            self.no_handle = str(error)


class GpuDecoder:
    """Decodes one chunk at a time.

    It waits only for events. torch's check for host syncs is global, and would take any other wait for one
    of the training loop's.
    """

    def __init__(self, shared: DeviceResources) -> None:
        self._shared, self._device = shared, shared.device
        self._stream = torch.cuda.Stream(shared.device, priority=-1)  # its kernels pass the step's own
        self._nvjpeg: nvjpeg.BatchDecoder | None = None

    def decode(self, chunk: Chunk) -> Tensor:
        """Give the upright pixels, end to end, once they are written."""
        size = int(chunk.decoded_starts[-1])
        size += -size % _SIZE_STEP if size > _SIZE_STEP else 0
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            with torch.cuda.stream(self._shared.memory_stream):
                output = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._stream.wait_stream(self._shared.memory_stream)  # deterministic mode fills what it allocates
            pinned = self._pinned(chunk.buffer.numpy())
            try:
                self._fill(output, chunk, pinned)
            finally:
                self._wait()
        return output

    def _fill(self, output: Tensor, chunk: Chunk, pinned: Tensor) -> None:
        kinds, starts, places = chunk.table["kind"], chunk.starts.tolist(), chunk.decoded_starts.tolist()
        for_pillow = np.flatnonzero(kinds == FOR_CPU).tolist()
        if len(jpegs := np.flatnonzero(kinds == FOR_GPU)):
            try:
                self._decode_jpegs(output, chunk, pinned, jpegs)
            except nvjpeg.NvjpegError as error:
                self._wait()
                _warn_once(f"The CPU decodes some batches' JPEGs, which is slower: {error}.")
                for_pillow += jpegs.tolist()
        last = 0
        for kind, run in itertools.groupby(kinds.tolist()):
            first, last = last, last + len(list(run))
            if kind == PIXELS:
                output[places[first] : places[last]].copy_(
                    pinned[starts[first] : starts[last]], non_blocking=True
                )
        for index in for_pillow:
            output[places[index] : places[index + 1]].copy_(
                self._pinned(chunk.pixels(index)), non_blocking=True
            )

    def _decode_jpegs(self, output: Tensor, chunk: Chunk, pinned: Tensor, jpegs: np.ndarray) -> None:
        if self._shared.handle is None:
            raise nvjpeg.NvjpegError(self._shared.no_handle)
        self._nvjpeg = self._nvjpeg or nvjpeg.BatchDecoder(self._shared.handle)
        rows, places, ends = chunk.table[jpegs], chunk.decoded_starts[jpegs], chunk.decoded_starts[jpegs + 1]
        widths = np.where(np.isin(rows["orientation"], QUARTER_TURNS), rows["height"], rows["width"])

        marks = np.tile(np.array(_UNWRITTEN, np.uint8), len(jpegs))
        marked = self._pinned((ends[:, None] + np.arange(-3, 0)).ravel()).to(self._device, non_blocking=True)
        output.index_copy_(0, marked, self._pinned(marks).to(self._device, non_blocking=True))
        self._wait()
        files, outputs = pinned.data_ptr() + chunk.starts[jpegs], output.data_ptr() + places
        self._nvjpeg.decode(files, rows["length"], outputs, widths, self._stream.cuda_stream)
        found = self._pinned(marks).copy_(output.index_select(0, marked), non_blocking=True)
        self._wait()
        if (found.numpy() == marks).reshape(-1, 3).all(1).any():
            raise nvjpeg.NvjpegError("nvJPEG left an image unwritten")

        for index in np.flatnonzero(rows["orientation"] != 1):
            _turn(output[places[index] : ends[index]], int(widths[index]), int(rows["orientation"][index]))

    def _pinned(self, array: np.ndarray) -> Tensor:
        """numpy makes the copy, as torch would start a thread on every core for it."""
        dtype = getattr(torch, array.dtype.name)
        copy = torch.empty(array.size, dtype=dtype, device="cpu", pin_memory=self._device.type == "cuda")
        np.copyto(copy.numpy(), array)
        return copy

    def _wait(self) -> None:
        done = torch.cuda.Event(blocking=True)
        done.record(self._stream)
        done.synchronize()


def _turn(pixels: Tensor, width: int, orientation: int) -> None:
    """Turn an image's flat pixels upright, in place."""
    stored = pixels.view(-1, width, 3)
    upright = stored.flip(_FLIPS[orientation]) if _FLIPS[orientation] else stored.clone()
    if orientation in QUARTER_TURNS:
        upright = upright.transpose(0, 1)
    pixels.view(upright.shape).copy_(upright)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)
