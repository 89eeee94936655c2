"""A batch of images, stacked or as a list of any sizes: its checks, and where its pixels lie."""

import struct
import warnings
from collections.abc import Sequence
from itertools import chain, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import working_dtype
from ..checks import FLOAT_DTYPES, check_tensor

_STRUCT_CODES = {torch.int64: "q", torch.float32: "f", torch.float64: "d"}
_MAX_INLINE_BYTES = 2**16  # CUDA queues a copy of up to so many with its data, and needs no pinned memory


class Shapes(NamedTuple):
    """All that the draws need to know of a batch.

    Attributes:
        sizes: Height and width of stacked images, or of each in a list, ``[2, N]`` on the host.
        like: A tensor of their dtype and device.
    """

    count: int  # type: ignore[assignment]
    channels: int
    sizes: tuple[int, int] | Tensor
    like: Tensor


class ImageList:
    """``[C, H, W]`` images of one dtype, device and C.

    A batch has hundreds, and asking for their layouts is most of the host's work. So the answers stay in flat
    lists, over which no loop is Python's.
    """

    def __init__(self, images: Sequence[Tensor]) -> None:
        if not images:
            raise ValueError("images is an empty list, which has no device or channels. Give [0, C, H, W].")
        self.images = images
        try:
            shapes = [*map(Tensor.size, images)]
        except TypeError:
            raise self._misfit() from None
        if {*map(len, shapes)} != {3}:
            raise self._misfit()
        sides = [*chain.from_iterable(shapes)]
        self._heights, self._widths = sides[1::3], sides[2::3]
        if not all(sides) or sides[::3].count(sides[0]) != len(images):
            raise self._misfit()
        self.first = images[0].unsqueeze(0)
        check_images(self.first)

    def shapes(self) -> Shapes:
        return list_shapes(self._heights, self._widths, self.first.shape[1], self.first)

    def layout(self) -> tuple[Tensor, int]:
        """Check what the draws do not depend on, and say where the pixels lie.

        Returns:
            ``[6, N]`` on the host: the addresses, three strides, heights and widths. Then a bound on the
            offsets within a channel.
        """
        images = self.images
        if len({image.dtype for image in images}) > 1 or len({*map(Tensor.get_device, images)}) > 1:
            raise self._misfit()
        strides = [*chain.from_iterable(map(Tensor.stride, images))]
        down, across = strides[1::3], strides[2::3]
        rows = [*map(Tensor.data_ptr, images)], strides[::3], down, across, self._heights, self._widths
        return _table(rows, torch.int64), max(down) * max(self._heights) + max(across) * max(self._widths)

    def _misfit(self) -> Exception:
        """Name the first image that is none, or is unlike the first."""
        kinds = []
        for index, image in enumerate(self.images):
            if not isinstance(image, Tensor):
                return TypeError(
                    f"images[{index}] must be a tensor, got {type(image).__name__}. For a path, give the "
                    "file's bytes; for a Pillow image or an array, v2.functional.to_image(image)."
                )
            if image.ndim != 3 or not image.numel():
                return ValueError(
                    f"images[{index}] must have shape [C, H, W] with a pixel or more, got {[*image.shape]}."
                )
            kinds.append((len(image), image.dtype, image.device))
        index = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
        one, other = (
            f"{x.dtype} {list(x.shape)} on {x.device}" for x in (self.images[0], self.images[index])
        )
        return ValueError(
            "The images of a list need one dtype, device and number of channels, which come first, but "
            f"images[0] is {one} and images[{index}] is {other}. Grey becomes RGB with .expand(3, -1, -1)."
        )


def _table(rows: Sequence[list[int]], dtype: torch.dtype) -> Tensor:
    """``torch.tensor(rows, dtype=dtype)``, several times as fast."""
    if not rows[0]:
        return torch.empty(len(rows), 0, dtype=dtype, device="cpu")
    pack = struct.Struct(f"{len(rows[0])}{_STRUCT_CODES[dtype]}").pack
    return torch.frombuffer(bytearray().join(starmap(pack, rows)), dtype=dtype).view(len(rows), -1)


def list_shapes(heights: list[int], widths: list[int], channels: int, like: Tensor) -> Shapes:
    return Shapes(len(heights), channels, _table((heights, widths), working_dtype(like)), like)


def stacked_shapes(images: Tensor) -> Shapes:
    check_images(images)
    return Shapes(images.shape[0], images.shape[1], (images.shape[2], images.shape[3]), images)


def upload(table: Tensor, beside: Tensor) -> Tensor:
    """Copy a small table to the device without waiting for the work that is queued there."""
    if not beside.is_cuda:
        return table.to(beside.device)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A CUDA graph cannot replay a list of images, whose sizes change. Augment outside it."
        )
    if table.nbytes > _MAX_INLINE_BYTES:
        table = table.pin_memory()
    return table.to(beside.device, non_blocking=True)


def check_images(images: Tensor) -> None:
    check_tensor("images", images)
    shape = tuple(images.shape)
    if len(shape) != 4 or 0 in shape[1:]:
        raise ValueError(
            f"images must have shape [N, C, H, W] with at least one pixel, got {list(shape)}. "
            "Add a missing axis with images[None], or merge extra ones with flatten."
        )
    if images.dtype != torch.uint8 and images.dtype not in FLOAT_DTYPES:
        raise TypeError(f"images must be uint8 or floating point, got {images.dtype}. Convert with .to().")
    if not torch.compiler.is_compiling() and shape[3] <= 4 and shape[1] > 16:
        warnings.warn(
            f"images of shape {list(shape)} are read as [N, C, H, W]. If the channels come last, "
            "pass images.permute(0, 3, 1, 2).",
            stacklevel=4,
        )


def memory_format(images: Tensor) -> torch.memory_format:
    """That of the result: channels-last if the ``[N, C, H, W]`` images are."""
    channels_last = not images.is_contiguous() and images.stride(1) == 1 and images.shape[1] > 1
    return torch.channels_last if channels_last else torch.contiguous_format
