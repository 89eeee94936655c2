"""The confusion matrix and the worst mistakes."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torchmetrics.functional.classification import multiclass_confusion_matrix

from ..data.loading.image_sets import ImageSet
from ..tracking.fonts import legible
from ..tracking.plots import captioned_sheet, chart
from .metrics import Predictions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CLASSES, MAX_MISTAKES = 30, 24
_NAME_LENGTH = 28
_SLANT = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}


def confusions(predictions: Predictions) -> tuple[list[int], np.ndarray]:
    """Count the predictions for up to ``MAX_CLASSES`` classes, those of the commonest mix-ups first.

    Returns:
        The K classes, in their order, and counts ``[K, K + 1]``: a row for each true class, a column
        for each predicted one, and a last column for all the classes left out.
    """
    labels, best, wrong = predictions.labels, predictions.best, predictions.wrong
    mix_ups = Counter(zip(labels[wrong].tolist(), best[wrong].tolist(), strict=True))
    wanted = [*(label for pair, _ in mix_ups.most_common() for label in pair), *labels.unique().tolist()]
    shown = sorted(list(dict.fromkeys(wanted))[:MAX_CLASSES])
    place = torch.full((max(wanted) + 1,), len(shown))
    place[shown] = torch.arange(len(shown))
    return shown, multiclass_confusion_matrix(place[best], place[labels], len(shown) + 1)[:-1].numpy()


def confusion_matrix(predictions: Predictions, class_names: list[str]) -> Image:
    shown, counts = confusions(predictions)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    rows, style = legible([class_names[label] for label in shown], _NAME_LENGTH)
    occurring = len(torch.cat([predictions.labels, predictions.best]).unique())
    columns, title = rows, f"{len(predictions.labels):,} images"
    if occurring > len(shown):
        columns, title = [*rows, "(any other)"], f"{len(shown)} of {occurring:,} classes, the most confused"

    def draw(axes: "Axes") -> None:
        axes.grid(False)
        axes.imshow(shares[:, : len(columns)], cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black" if row == column else "firebrick"
            count = str(counts[row, column])
            size = min(9, 32 / len(count))
            axes.text(column, row, count, ha="center", va="center", size=size, color=colour, in_layout=False)
        axes.set_xticks(range(len(columns)), columns, size=9, **(style | _SLANT if longest > 2 else style))
        axes.set_yticks(range(len(rows)), rows, size=9, **style)
        axes.set(xlabel="Predicted class", ylabel="True class", title=title)

    longest = max(map(len, columns))
    side = max(3.0, 0.33 * len(columns)) + 1 + 0.08 * longest
    return chart(draw, (side, side))


def worst_mistakes(
    predictions: Predictions, class_names: list[str], images: ImageSet, file_names: list[str]
) -> Image:
    """Plot the images whose wrong class won by the most, as they were decoded."""

    def names(row: int) -> tuple[str, str]:
        return class_names[predictions.labels[row]], class_names[predictions.best[row]]

    wrong = predictions.wrong.nonzero()[:, 0]
    return mistakes_sheet(predictions.images, wrong, predictions.gaps, names, images, file_names)


def mistakes_sheet(
    indices: Tensor,
    wrong: Tensor,
    gaps: Tensor,
    names: Callable[[int], tuple[str, str]],
    images: ImageSet,
    file_names: list[str],
) -> Image:
    """Plot the ``wrong`` rows that have the widest ``gaps``.

    ``indices`` has each row's place in ``images``, and ``names`` gives its true and its predicted classes.
    """
    worst = wrong[gaps[wrong].argsort(descending=True, stable=True)[:MAX_MISTAKES]]
    shown = indices[worst].tolist()
    captions = [
        [f"true: {true}", f"pred: {given}", file_names[index]]
        for (true, given), index in zip(map(names, worst.tolist()), shown, strict=True)
    ]
    title = f"Wrong on {len(wrong):,} of {len(indices):,} images"
    title += f". The worst {len(worst)}:" if len(worst) < len(wrong) else ""
    return captioned_sheet(title, list(images.pixels_at(shown).numpy()), captions, columns=6)
