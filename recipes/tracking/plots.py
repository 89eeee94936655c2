"""Plots as PIL images, drawn without a display."""

import io
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from .fonts import legible

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_SHEET_IMAGES = 32
_DPI = 110
_TILE, _GAP, _LINE = 176, 8, 15  # pixels
_CAPTION_LENGTH = 26

Statistic = float | Sequence[float] | None


def to_pixels(images: Tensor, *, mean: Statistic, std: Statistic) -> Tensor:
    """Undo the normalisation of ``[N, 3, H, W]`` images, giving uint8 on the CPU."""
    shift = torch.tensor(0.0 if mean is None else mean).view(-1, 1, 1)
    scale = torch.tensor(1.0 if std is None else std).view(-1, 1, 1)
    return (images.float().cpu() * scale + shift).clamp(0, 1).mul(255).round().byte()


def contact_sheet(images: Tensor, *, mean: Statistic, std: Statistic) -> Image.Image:
    """Tile the first images of a normalised batch, ``[N, 3, H, W]``."""
    grid = make_grid(to_pixels(images[:_SHEET_IMAGES], mean=mean, std=std), nrow=8, pad_value=255)
    return Image.fromarray(grid.permute(1, 2, 0).numpy())


def captioned_sheet(
    title: str,
    tiles: Sequence[np.ndarray | None],
    captions: Sequence[Sequence[str]],
    *,
    columns: int,
    side: int = _TILE,
) -> Image.Image:
    """Lay out uint8 ``[H, W, 3]`` tiles row by row, each ``side`` pixels long, above their captions.

    None leaves a place empty.
    """
    from matplotlib.figure import Figure

    lines, style = legible(
        [line for caption in captions for line in caption], _CAPTION_LENGTH * side // _TILE
    )
    top, row_height = 2 * _LINE + _GAP, side + max(map(len, captions), default=0) * _LINE + 2 * _GAP
    width, height = columns * (side + _GAP) + _GAP, top + math.ceil(len(tiles) / columns) * row_height
    corners = [
        (_GAP + place % columns * (side + _GAP), top + place // columns * row_height)
        for place in range(len(tiles))
    ]
    figure = Figure(figsize=(width / _DPI, height / _DPI))
    figure.text(_GAP / width, 1 - _GAP / height, title, va="top", size=11)
    texts = iter(lines)
    for (x, y), caption in zip(corners, captions, strict=True):
        for number in range(1, len(caption) + 1):
            figure.text(x / width, 1 - (y + side + number * _LINE) / height, next(texts), size=7.5, **style)
    sheet = _render(figure)
    for (x, y), tile in zip(corners, tiles, strict=True):
        if tile is None:
            continue
        scale = side / max(tile.shape[:2])
        size = max(1, round(tile.shape[1] * scale)), max(1, round(tile.shape[0] * scale))
        resampling = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BICUBIC
        sheet.paste(Image.fromarray(tile).resize(size, resampling), (x, y + side - size[1]))
    return sheet


def name_lines(name: str) -> list[str]:
    """A file's folder and its own name, as two lines of a caption."""
    return [part for part in name.rpartition("/")[::2] if part]


def chart(draw: Callable[["Axes"], None], inches: tuple[float, float] = (6.4, 4.4)) -> Image.Image:
    """Let ``draw`` fill one pair of axes."""
    from matplotlib.figure import Figure  # most of a second, which a refused command need not pay

    figure = Figure(figsize=inches, layout="constrained")
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    draw(axes)
    return _render(figure)


def _render(figure: "Figure") -> Image.Image:
    figure.savefig(png := io.BytesIO(), format="png", dpi=_DPI)
    return Image.open(png).convert("RGB")
