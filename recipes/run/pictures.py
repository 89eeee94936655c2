"""Pictures as PIL images, drawn without a display."""

import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHEET_IMAGES = 32


def contact_sheet(
    images: Tensor, *, mean: float | Sequence[float] | None, std: float | Sequence[float] | None
) -> Image.Image:
    """Undo the normalisation of the first images of a batch, ``[N, 3, H, W]``, and tile them."""
    shift = torch.tensor(0.0 if mean is None else mean).view(-1, 1, 1)
    scale = torch.tensor(1.0 if std is None else std).view(-1, 1, 1)
    grid = make_grid(images[:_SHEET_IMAGES].float().cpu() * scale + shift, nrow=8, pad_value=1)
    return Image.fromarray(grid.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).numpy())


def chart(draw: Callable[["Axes"], None]) -> Image.Image:
    """Let ``draw`` fill one pair of axes."""
    from matplotlib.figure import Figure  # most of a second, which a refused command need not pay

    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    draw(axes)
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return Image.open(png).convert("RGB")
