"""What the detection metrics share: checking the lists, and judging each image's boxes as it arrives."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat
from torchvision.ops import box_iou

from .._compat.torchmetrics import GatheredMetric

# What a row records: a detection's verdict; an object to recall; the verdict on a present class's top box.
WRONG, RIGHT, OBJECT, MISSED, LOCATED = range(5)
_OVERLAP = 0.5
_FLAGS = ("difficult", "iscrowd")

Entry = Mapping[str, Any]


class DetectionMetric(GatheredMetric):
    """A metric for each class, from rows of label, score and kind. No box is kept.

    VOC's mAP and CorLoc record the same rows, since a ``MetricCollection`` may let them share one state.
    """

    _state_dtypes: ClassVar = {
        "labels": torch.int64,
        "scores": torch.float32,
        "kinds": torch.uint8,
        "lengths": torch.int64,  # each image's number of rows
        "index": torch.int64,
    }
    _vectors = ("per_class",)

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(num_classes, bool) or not hasattr(num_classes, "__index__") or num_classes < 1:
            raise ValueError(f"num_classes must be a whole number above 0, but is {num_classes!r}.")
        self.num_classes = int(num_classes)

    def update(self, preds: Sequence[Entry], target: Sequence[Entry], index: Tensor | None = None) -> None:
        """Add images. Boxes are continuous, 0-based ``x1, y1, x2, y2``.

        Args:
            preds: For each image, ``boxes`` ``[N, 4]``, ``scores`` ``[N]`` and ``labels`` ``[N]``.
            target: For each image, ``boxes`` ``[K, 4]``, ``labels`` ``[K]`` and optionally
                the flags ``difficult`` and ``iscrowd``, ``[K]`` each.
            index: Optionally each image's position in the whole set. With it an image that a
                ``DistributedSampler`` repeats counts once.
        """
        if isinstance(preds, Mapping) or isinstance(target, Mapping):
            raise TypeError("preds and target must be lists with a dict for each image, even for one image.")
        if len(preds) != len(target):
            raise ValueError(f"preds has {len(preds)} images, but target has {len(target)}.")
        positions = _array([] if index is None else index)
        if index is not None and (positions.shape != (len(preds),) or _is_fractional(positions)):
            raise ValueError(
                f"index must be {len(preds)} integers, each image's position in the whole set,"
                f" but is {positions.dtype.name} of shape {list(positions.shape)}."
            )
        images = [
            self._match(
                _best_first(_read_entry(found, f"preds[{place}]", ("scores",), self.num_classes)),
                _read_entry(truth, f"target[{place}]", _FLAGS, self.num_classes),
            )
            for place, (found, truth) in enumerate(zip(preds, target, strict=True))
        ]
        rows = np.concatenate([np.empty((3, 0)), *images], axis=1)
        lengths = [image.shape[1] for image in images]
        for (name, dtype), state in zip(self._state_dtypes.items(), (*rows, lengths, positions), strict=True):
            getattr(self, name).append(torch.tensor(state, dtype=dtype, device=self.device))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Add images, and evaluate them on their own."""
        return self._evaluate(*(rows.cpu() for rows in self._add_batch(*args, **kwargs)))

    def compute(self) -> dict[str, Tensor]:
        """Evaluate the images of every batch and rank."""
        states = ((getattr(self, name), dtype) for name, dtype in self._state_dtypes.items())
        return self._evaluate(
            *(
                dim_zero_cat(state).cpu() if len(state) else torch.empty(0, dtype=dtype)
                for state, dtype in states
            )
        )

    def _evaluate(
        self, labels: Tensor, scores: Tensor, kinds: Tensor, lengths: Tensor, index: Tensor
    ) -> dict[str, Tensor]:
        if len(index):
            if len(index) != len(lengths):
                raise ValueError(
                    f"only {len(index)} of {len(lengths)} images have an index. Give one to all or none."
                )
            keep = torch.from_numpy(_is_first(index.numpy())).repeat_interleave(lengths).nonzero()[:, 0]
            keep = keep[index.repeat_interleave(lengths)[keep].argsort(stable=True)]
            labels, scores, kinds = labels[keep], scores[keep], kinds[keep]
        per_class = self._per_class(labels, scores, kinds)
        result = {"mean": per_class.nanmean(), "per_class": per_class}
        return {name: value.float().to(self.device) for name, value in result.items()}

    def _match(self, found: tuple[np.ndarray, ...], truth: tuple[np.ndarray, ...]) -> np.ndarray:
        """One image's rows, as float64 ``[3, rows]``: label, score and kind. ``found`` comes best first."""
        return _match_as_voc(found, truth)

    def _ranked(self, labels: Tensor, scores: Tensor, kinds: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
        """For each class, the kinds of these ``rows`` by falling score. Ties keep their order."""
        for key in (-scores, labels):
            rows = rows[key[rows].argsort(stable=True)]
        return kinds[rows].split(labels[rows].bincount(minlength=self.num_classes).tolist())

    @abstractmethod
    def _per_class(self, labels: Tensor, scores: Tensor, kinds: Tensor) -> Tensor:
        """Give float64 ``[num_classes]`` for the rows of all images, which are on the CPU."""


def precision_envelope(right: Tensor, objects: int) -> Tensor:
    """The best precision on or after finding the first, second, … object. ``right`` is by falling score."""
    ranks = right.nonzero()[:, 0] + 1
    precision = torch.zeros(objects, dtype=torch.float64)
    precision[: len(ranks)] = torch.arange(1, len(ranks) + 1, dtype=torch.float64) / ranks
    return precision.flip(0).cummax(0).values.flip(0)


def shared_areas(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """``[N, K]``: the area of each pair's intersection."""
    starts, ends = (
        np.maximum(boxes[:, None, :2], others[:, :2]),
        np.minimum(boxes[:, None, 2:], others[:, 2:]),
    )
    return (ends - starts).clip(0).prod(2)


def _read_entry(
    entry: Entry, place: str, extras: tuple[str, ...], num_classes: int
) -> tuple[np.ndarray, ...]:
    """Check one image's dict, and give its boxes, labels and ``extras``. NumPy is quicker on so few."""
    if not isinstance(entry, Mapping):
        raise TypeError(f"{place} must be a dict, but is a {type(entry).__name__}.")
    for key in ("boxes", "labels", *extras):
        if key not in entry and key not in _FLAGS:
            hint = " Are preds and target swapped?" if key == "scores" else ""
            raise ValueError(f"{place} has no {key!r}, only {list(entry)}.{hint}")
    boxes, labels = _array(entry["boxes"]).astype(np.float64), _array(entry["labels"])
    boxes = boxes if boxes.size else boxes.reshape(0, 4)
    columns = [_array(entry.get(extra, np.zeros(labels.shape))).astype(np.float64) for extra in extras]
    for extra, values in zip(extras, columns, strict=True):
        if boxes.shape[1:] != (4,) or not labels.shape == values.shape == boxes.shape[:1]:
            raise ValueError(
                f"{place} needs boxes [N, 4], labels [N] and {extra} [N], but they are"
                f" {list(boxes.shape)}, {list(labels.shape)} and {list(values.shape)}."
            )
        if not (np.isfinite(boxes).all() and np.isfinite(values).all()):
            raise ValueError(f"{place} has boxes or {extra} that are NaN or infinite.")
    if _is_fractional(labels):
        raise TypeError(f"{place} has labels that must be integers, but are {labels.dtype.name}.")
    labels = labels.astype(np.int64)
    if len(strays := labels[(labels < 0) | (labels >= num_classes)]):
        hint = " Do they start at 1?" if strays.max() == num_classes else ""
        raise ValueError(
            f"{place} has label {int(strays[0])}, but there are {num_classes} classes"
            f" (0 to {num_classes - 1}).{hint}"
        )
    if len(reversed_boxes := boxes[(boxes[:, 2:] < boxes[:, :2]).any(1)]):
        raise ValueError(
            f"{place} has the box {reversed_boxes[0].tolist()}, which ends before it starts."
            " Boxes are x1, y1, x2, y2; are these x, y, width, height?"
        )
    return boxes, labels, *columns


def _best_first(found: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    order = np.argsort(-found[2], kind="stable")
    return tuple(part[order] for part in found)


def _match_as_voc(found: tuple[np.ndarray, ...], truth: tuple[np.ndarray, ...]) -> np.ndarray:
    (boxes, labels, scores), (objects, classes, difficult, iscrowd) = found, truth
    crowd, same_class = iscrowd != 0, labels[:, None] == classes
    overlaps = box_iou(torch.from_numpy(boxes), torch.from_numpy(objects[~crowd])).numpy()
    overlaps = np.where((overlaps > _OVERLAP) & same_class[:, ~crowd], overlaps, 0)
    taken = np.hstack([np.zeros((len(boxes), 1)), overlaps]).argmax(1)  # objects count from 1; 0 is none
    right = (taken > 0) & _is_first(taken)
    in_crowd = ~right & (_lies_in(boxes, objects[crowd]) & same_class[:, crowd]).any(1)
    counted = (np.append(0, difficult[~crowd])[taken] == 0) & ~in_crowd

    top, easy = _is_first(labels), classes[(difficult == 0) & ~crowd]
    present = np.setdiff1d(classes[~crowd], labels[top & in_crowd])
    located = (present[:, None] == labels[top & right]).any(1)
    columns = (
        (labels[counted], easy, present),
        (scores[counted], np.zeros(len(easy) + len(present))),
        (
            np.where(right[counted], RIGHT, WRONG),
            np.full(len(easy), OBJECT),
            np.where(located, LOCATED, MISSED),
        ),
    )
    return np.stack([np.concatenate(column) for column in columns])


def _lies_in(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """``[N, K]``: whether at least half of each box's own area is inside each region."""
    shared, areas = shared_areas(boxes, regions), (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return (shared > 0) & (shared >= _OVERLAP * areas[:, None])


def _is_first(values: np.ndarray) -> np.ndarray:
    """Whether each entry of ``[N]`` is the first with its value."""
    first = np.zeros(len(values), bool)
    first[np.unique(values, return_index=True)[1]] = True
    return first


def _array(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    # Floats go through float64, as NumPy has no bfloat16.
    return (values.cpu().double() if values.is_floating_point() else values).numpy(force=True)


def _is_fractional(values: np.ndarray) -> bool:
    """An empty list becomes an array of floats, which is no mistake."""
    return values.dtype.kind not in "iu" and values.size > 0
