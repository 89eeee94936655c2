"""``fulgurite export``: the student as ONNX, or the first stage, which scores the proposals it is given."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...config.planning import Plan
from ...inference.network import normalization
from ...inference.onnx_export import DESCRIPTION, MODEL, Part, checked_opset, export_model
from ...inference.results import results, write_description
from ..builder import STAGE_WORDS, Model
from ..model.detector import Detector
from ..model.regions import Regions
from ..model.trunk import Trunk
from ..predictor import load_stage
from ..results.writers import shortest_floats
from ..student.stage import StudentStage
from .export_student import export_student

log = logging.getLogger(__name__)

_OUTPUTS = ["scores", "boxes"]
_FREE_AXES = {"data": {0: "batch", 2: "height", 3: "width"}, "proposals": {0: "batch", 1: "boxes"}}
# Images, their height and width in steps of two cells, and boxes. The first is traced.
_EXAMPLE_SHAPES = ((2, 3, 5, 7), (1, 6, 4, 40), (3, 2, 3, 11), (1, 1, 1, 1))


class BatchDetector(nn.Module):
    """The backbone and detector for one batch of equal-sized images, with dynamic shapes for ONNX."""

    def __init__(self, trunk: Trunk, detector: Detector) -> None:
        super().__init__()
        self.backbone, self.detector = trunk, detector

    def forward(self, images: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor]:
        """Give the scores ``[B, R, C]`` and the refined boxes ``[B, R, 4]``.

        Args:
            images: Normalised, ``[B, 3, H, W]``.
            proposals: x1, y1, x2, y2 in their pixels, ``[B, R, 4]``. One without an area is padding.
        """
        streams, features = self.detector.streams, self.backbone(images)
        regions = _regions(images, proposals)
        index = torch.arange(proposals.shape[0], dtype=torch.float32)[:, None, None]
        rois = torch.cat([index.expand_as(proposals[..., :1]), regions.boxes * _extent(features)], 2)
        rows = streams.output(streams.hidden(streams.roi_features(features, rois.flatten(0, 1))))
        outputs = streams.split_outputs(rows.unflatten(0, proposals.shape[:2]), regions.valid)
        scores, boxes = self.detector.postprocess(outputs, regions)
        return scores, boxes * _extent(images)

    def reference(self, images: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the same outputs with the detector's own code, which takes image after image."""
        regions = _regions(images, proposals)._replace(counts=[proposals.shape[1]] * len(images))
        scores, boxes = self.detector.score(list(self.backbone(images)), regions)
        return scores, boxes * _extent(images)


def export(plan: Plan) -> None:
    assert plan.checkpoint
    opset = checked_opset(plan)
    with results(plan, (MODEL, DESCRIPTION)) as folder:
        model, stage = load_stage(plan, "32-true")
        name = "first" if stage is model else "student"
        log.info("Exporting %s.", STAGE_WORDS[name])
        if isinstance(stage, StudentStage):
            about = export_student(stage, folder, opset)
        else:
            about = _export_first_stage(stage, folder, opset)
        classes = {
            "class_names": plan.checkpoint.class_names,
            "category_ids": model.detector.category_ids.tolist(),
            "thresholds": shortest_floats(stage.thresholds.numpy()),
        }
        write_description(folder / DESCRIPTION, plan, {"stage": name} | about | classes)


def _export_first_stage(model: Model, folder: Path, opset: int | None) -> dict[str, Any]:
    """Write the file, and give its description."""
    module = BatchDetector(model.extractor.trunk, model.detector)
    inference, step = model.inference, 2 * model.extractor.trunk.stride
    cases = [
        _example_inputs(batch, rows * step, columns * step, boxes)
        for batch, rows, columns, boxes in _EXAMPLE_SHAPES
    ]
    whole = Part(list(_FREE_AXES), _OUTPUTS, cases, module.reference)
    sizes = {
        "short_sides": list(inference.scales.sides),
        "max_side": inference.scales.longest,
        "multiple_of": step,
        "mirror": inference.flip,
    }
    return {
        "onnx": export_model(module, folder / MODEL, opset, _FREE_AXES, _OUTPUTS, [whole]),
        "preprocessing": sizes | normalization(model.extractor.augment),
        "nms": inference.nms,
        "detections": inference.detections,
    }


def _extent(images: Tensor) -> Tensor:
    """Width, height, width, height."""
    return torch.stack([torch.full((), images.shape[axis], dtype=torch.float32) for axis in (3, 2, 3, 2)])


def _regions(images: Tensor, proposals: Tensor) -> Regions:
    boxes = (proposals / _extent(images)).clamp(0, 1)
    return Regions(boxes, (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1]), [])


def _example_inputs(batch: int, height: int, width: int, count: int) -> tuple[Tensor, Tensor]:
    """Noise and random boxes. Each image after the first ends in a box of padding."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(batch, 3, height, width, generator=generator)
    corners = torch.rand(batch, count, 2, 2, generator=generator).sort(2).values.flatten(2)
    corners[1:, -1] = 0
    return images, corners * _extent(images)
