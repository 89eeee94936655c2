"""Colour jitter in plain torch, on grey or RGB images from 0 to 1."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..augment_params import JITTER

NEUTRAL = (1.0, 1.0, 1.0, 0.0)  # of each of JITTER


def grey(images: Tensor) -> Tensor:
    """The luma of ITU-R 601, ``[N, 1, H, W]``."""
    if images.shape[1] == 1:
        return images
    return 0.2989 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def blend(images: Tensor, plain: Tensor, factor: Tensor) -> Tensor:
    """Move from ``plain`` to the images, or past them."""
    return (plain + factor * (images - plain)).clamp(0, 1)


def can_look_at(tensor: Tensor) -> bool:
    """Whether work may be skipped by its values, with no wait for a GPU and no break in a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def change_some(images: Tensor, chosen: Tensor, change: Callable[..., Tensor], *draws: Tensor) -> Tensor:
    """Give the ``chosen`` images, ``[N]``, their ``change(images, *draws)``."""
    if can_look_at(images):
        return images.index_put((chosen,), change(images[chosen], *(draw[chosen] for draw in draws)))
    return torch.where(chosen.view(-1, 1, 1, 1), change(images, *draws), images)


def jitter(images: Tensor, fields: dict[str, Tensor]) -> Tensor:
    """Apply those of ``JITTER`` that are among the ``fields``, each image in its own order."""
    present = [index for index, name in enumerate(JITTER) if name in fields]
    if not present:
        return images
    order = fields["order"] if "order" in fields else images.new_zeros(len(images), len(JITTER))
    keys = torch.stack(
        [order[:, index] for index in present], 1
    )  # a list as the index would wait for the GPU
    for turn in keys.argsort(dim=1, stable=True).unbind(1):
        for place, index in enumerate(present):
            factor = fields[JITTER[index]]
            is_due = (turn == place) & (factor != NEUTRAL[index])
            images = change_some(images, is_due, partial(_adjusted, JITTER[index]), factor)
    return images


def _adjusted(name: str, images: Tensor, factor: Tensor) -> Tensor:
    factor = factor.view(-1, 1, 1, 1)
    if name == "brightness":
        return (images * factor).clamp(0, 1)
    if name == "hue":
        return _shift_hue(images, factor) if images.shape[1] == 3 else images
    return blend(
        images, grey(images).mean((2, 3), keepdim=True) if name == "contrast" else grey(images), factor
    )


def _shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Keep each pixel's largest and smallest channel, which are HSV's value and saturation."""
    red, green, blue = images.split(1, 1)
    top = images.amax(1, keepdim=True)
    chroma = top - images.amin(1, keepdim=True)
    off_red = torch.where(top == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = torch.where(top == red, green - blue, off_red) / chroma.clamp_min(1e-12) + 6 * turns
    place = torch.cat([sixths + 5, sixths + 3, sixths + 1], 1) % 6
    return top - chroma * place.minimum(4 - place).clamp(0, 1)
