"""A batch of images, stacked or as a list of any sizes: its checks, and where its pixels lie."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backend import working_dtype
from ..checks import FLOAT_DTYPES, check_tensor


class Shapes(NamedTuple):
    """All that the draws need to know of a batch.

    Attributes:
        sizes: Height and width of stacked images, or of each in a list, ``[2, N]`` on their device.
        like: A tensor of their dtype and device.
    """

    count: int  # type: ignore[assignment]
    channels: int
    sizes: tuple[int, int] | Tensor
    like: Tensor


class ImageList:
    """Checked ``[C, H, W]`` images of one dtype, device and C. A batch has hundreds: one look at each."""

    def __init__(self, images: Sequence[Tensor]) -> None:
        if not images:
            raise ValueError("images is an empty list, which has no device or channels. Give [0, C, H, W].")
        self.images, first = images, images[0]
        if not isinstance(first, Tensor):
            raise _misfit(0, first, first)
        kind, rows = (3, first.dtype, first.get_device()), []
        for index, image in enumerate(images):
            if not isinstance(image, Tensor) or (image.ndim, image.dtype, image.get_device()) != kind:
                raise _misfit(index, image, first)
            rows += [image.data_ptr(), *image.stride(), *image.shape]
        # A row an image: its start from the first one's, three strides, C, H and W.
        self.layout = np.array(rows, np.int64).reshape(-1, 7)
        self.layout[:, 0] = (self.layout[:, 0] - rows[0]) // first.element_size()
        is_odd = (self.layout[:, 4] != len(first)) | (self.layout[:, 4:] == 0).any(1)
        if is_odd.any():
            raise _misfit(int(is_odd.argmax()), images[is_odd.argmax()], first)
        check_images(first[None])

    def shapes(self) -> Shapes:
        return list_shapes(self.layout[:, 5:], len(self.images[0]), self.images[0])

    def span(self) -> int:
        """The largest offset within an image."""
        return int((self.layout[:, 1:4] * self.layout[:, 4:]).sum(1).max())


def list_shapes(sizes: np.ndarray, channels: int, like: Tensor) -> Shapes:
    """Describe images with these heights and widths, ``[N, 2]``."""
    return Shapes(len(sizes), channels, upload(torch.tensor(sizes.T, dtype=working_dtype(like)), like), like)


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
    return table.pin_memory().to(beside.device, non_blocking=True)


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


def _misfit(index: int, image: object, first: Tensor) -> Exception:
    if not isinstance(image, Tensor):
        return TypeError(
            f"images[{index}] must be a tensor, got {type(image).__name__}. For a path, give the file's "
            "bytes; for a Pillow image or an array, torchvision's v2.functional.to_image(image)."
        )
    if image.ndim != 3 or not image.numel():
        return ValueError(
            f"images[{index}] must have shape [C, H, W] with at least one pixel, got {list(image.shape)}."
        )
    one, other = (f"{x.dtype} {list(x.shape)} on {x.device}" for x in (first, image))
    return ValueError(
        f"The images of a list need one dtype, device and number of channels, which come first, but "
        f"images[0] is {one} and images[{index}] is {other}. Grey becomes RGB with .expand(3, -1, -1)."
    )
