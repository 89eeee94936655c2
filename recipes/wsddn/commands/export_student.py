"""The student as one ONNX graph from images to final boxes, and the check of that graph."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from fulgurite.data.images.rgb8 import DECODING

from ...inference.network import normalization
from ...inference.onnx_detection_ops import after_nms, stretch
from ...inference.onnx_export import MODEL, Part, export_model
from ...inference.pixels import stretched
from ..inference import MIN_SCORE
from ..photos import Detections
from ..results.thresholds import above_thresholds
from ..student.stage import StudentStage

_FREE_AXES = {"images": {0: "batch", 1: "height", 2: "width"}}
_OUTPUTS, _PIXELS, _CELLS = ["boxes", "scores", "labels", "count"], "stretched", ["cell_logits", "cell_boxes"]
_NO_LABEL = -1
# Images, and their height and width over the student's side. The first is traced.
_EXAMPLE_SHAPES = ((2, 0.8, 1.15), (1, 2.7, 1), (3, 0.3, 0.45))
_RESIZE_TOLERANCE = 0.011  # two levels, since each axis may round the other way
# For each made-up image, how many scores there are beside each class's first: from too many boxes to few.
_CANDIDATES, _BOXES = (1000, 50, 5), 512


class ImagesToBoxes(nn.Module):
    """``StudentStage.detect_in`` and ``above_thresholds``, after the resizing, in tensors of fixed shapes.

    Attributes:
        rows: Of each output. Beyond ``detections``, each class but one may add its top box.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, stage: StudentStage) -> None:
        super().__init__()
        self.network, self.stage = stage.network, stage
        self.rows = stage.detections + len(stage.thresholds) - 1
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(normalization(stage.augment)[name])[:, None, None])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Give the outputs for uint8 ``[B, H, W, 3]``, and then the values at which the check cuts."""
        pixels = stretch(images.permute(0, 3, 1, 2), self.stage.side)
        logits, cell_boxes = self.network((pixels.float() - self.mean) / self.std)
        boxes = cell_boxes.clamp(0, 1)
        scores, places = self._best(boxes, logits.sigmoid().mT)
        extent = torch.stack(
            [torch.full((), images.shape[axis], dtype=torch.float32) for axis in (2, 1, 2, 1)]
        )
        cells, is_box = boxes.shape[1], scores > 0
        boxes = boxes.gather(1, (places % cells)[..., None].expand(-1, -1, 4)) * extent
        labels = (places // cells).where(is_box, _NO_LABEL)
        return boxes * is_box[..., None], scores, labels, is_box.sum(1), pixels, logits, cell_boxes

    def _best(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Of ``scores`` ``[B, C, N]``, the final ones and then zeros, with their places in ``C × N``."""
        scores = after_nms(boxes, scores, self.stage.nms, self.stage.detections)
        is_top = torch.arange(scores.shape[2]) == scores.argmax(2, keepdim=True)
        above = scores * (scores > self.network.thresholds[:, None])
        # The padding is for a student with fewer scores than rows.
        scores, above, tops = (
            nn.functional.pad(x.flatten(1), (0, self.rows)) for x in (scores, above, above * is_top)
        )
        best, places = scores.topk(self.stage.detections)
        capped = torch.zeros_like(scores).scatter(1, places, above.gather(1, places) * (best > MIN_SCORE))
        return capped.maximum(tops).topk(self.rows)


def export_student(stage: StudentStage, folder: Path, opset: int | None) -> dict[str, Any]:
    """Write the file, and give its description.

    Rounding may swap two boxes whose scores nearly tie, and noise may give no box at all. So the graph is
    checked in three parts, and the last is given made-up scores and boxes that leave nothing in doubt.
    """
    module, generator = ImagesToBoxes(stage), torch.Generator().manual_seed(0)
    shapes = [(batch, *(round(stage.side * x) + 1 for x in zooms), 3) for batch, *zooms in _EXAMPLE_SHAPES]
    images = [torch.randint(256, shape, dtype=torch.uint8, generator=generator) for shape in shapes]

    def resize(images: Tensor) -> list[Tensor]:
        each = [stretched(image.numpy(), stage.side, images.device, bgr=False)[0] for image in images]
        return [torch.stack(each)]

    def score(_: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return stage.network(stage.augment(pixels))

    def select(images: Tensor, logits: Tensor, boxes: Tensor) -> list[Tensor]:
        answering: Any = lambda _: (logits, boxes)  # noqa: E731
        sizes = [(images.shape[1], images.shape[2])] * len(images)
        found = replace(stage, network=answering).detect_in(resize(images)[0], sizes)
        return _padded([above_thresholds(each, stage.thresholds.numpy()) for each in found], module.rows)

    squares = [[each, *resize(each)] for each in images]
    made_up = [images[-1], *_made_up_cells(stage, score(*squares[1])[0].shape[1], generator)]
    parts = [
        Part(["images"], [_PIXELS], [[each] for each in images], resize, _RESIZE_TOLERANCE),
        Part(["images", _PIXELS], _CELLS, squares, score),  # every part reads the shape of the images
        Part(["images", *_CELLS], _OUTPUTS, [made_up, [x[1:2] for x in made_up]], select),
    ]
    return {
        "onnx": export_model(module, folder / MODEL, opset, _FREE_AXES, _OUTPUTS, parts),
        "preprocessing": {"decoding": DECODING, "color": "RGB", "layout": "NHWC", "dtype": "uint8"},
        "padding": {"boxes": 0, "scores": 0, "labels": _NO_LABEL},
        "size": [stage.side, stage.side],
        "nms": stage.nms,
        "detections": stage.detections,
    }


def _made_up_cells(stage: StudentStage, cells: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The network's outputs, with no score near another or a threshold, and no IoU near that of NMS."""
    centres, reach = torch.rand(2, _BOXES, 2, generator=generator)
    boxes = torch.cat([centres - 0.02 - reach / 4, centres + 0.02 + reach / 4], 1)
    overlaps = box_iou(boxes.clamp(0, 1), boxes.clamp(0, 1)).triu(1)
    boxes = boxes[~((overlaps > 0) & ((overlaps - stage.nms).abs() < 1e-3)).any(0)]
    classes = len(stage.thresholds)
    scores = torch.zeros(len(_CANDIDATES), cells * classes)
    for row, count in zip(scores, _CANDIDATES, strict=True):
        count = min(classes + count, len(row))
        levels = (torch.randperm(count, generator=generator) + 0.5) / count
        row[:count] = levels + 4e-5 * (
            (levels - stage.thresholds[torch.arange(count) % classes]).abs() < 2e-5
        )
    scores = scores.unflatten(1, (cells, classes))[:, torch.randperm(cells, generator=generator)]
    return scores.logit(1e-12), boxes[torch.randint(len(boxes), scores.shape[:2], generator=generator)]


def _padded(found: list[Detections], rows: int) -> list[Tensor]:
    """As the graph's outputs."""
    boxes, scores = np.zeros((len(found), rows, 4), np.float32), np.zeros((len(found), rows), np.float32)
    labels, counts = np.full(scores.shape, _NO_LABEL), np.array([len(each.boxes) for each in found])
    for image, (each, count) in enumerate(zip(found, counts, strict=True)):
        boxes[image, :count], scores[image, :count], labels[image, :count] = (
            each.boxes,
            each.scores,
            each.labels,
        )
    return [torch.from_numpy(x) for x in (boxes, scores, labels, counts)]
