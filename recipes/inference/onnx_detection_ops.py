"""The steps before and after a detector's network that torch's exporter lacks, as operators that it takes.

They are only traced. Each becomes a few standard nodes.
"""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18
from torch import Tensor

_op: Any = opset18
_library = torch.library.Library("fulgurite_onnx", "DEF")
_library.define("stretch(Tensor images, int side) -> Tensor")
_library.define("after_nms(Tensor boxes, Tensor scores, float iou, int most) -> Tensor")
_library.impl("stretch", lambda images, side: images.new_empty(*images.shape[:2], side, side), "Meta")
_library.impl("after_nms", lambda boxes, scores, iou, most: torch.empty_like(scores), "Meta")


def stretch(images: Tensor, side: int) -> Tensor:
    """Resize uint8 ``[B, 3, H, W]`` to a square, with Pillow's bilinear filter."""
    return torch.ops.fulgurite_onnx.stretch(images, side)


def after_nms(boxes: Tensor, scores: Tensor, iou: float, most: int) -> Tensor:
    """``scores`` ``[B, C, N]`` of ``boxes`` ``[B, N, 4]``: 0 but for each class's ``most`` best survivors."""
    return torch.ops.fulgurite_onnx.after_nms(boxes, scores, iou, most)


def _stretch(images: Any, side: int) -> Any:
    sizes = _op.Concat(_op.Shape(images, end=2), _op.Constant(value_ints=[side, side]), axis=0)
    return _op.Resize(images, None, None, sizes, mode="linear", antialias=1, exclude_outside=1)


def _after_nms(boxes: Any, scores: Any, iou: float, most: int) -> Any:
    limits = _op.Constant(value_ints=[most]), _op.Constant(value_floats=[float(iou)])
    kept = _op.NonMaxSuppression(boxes, scores, *limits)  # rows of image, class and box
    return _op.ScatterND(_op.ConstantOfShape(_op.Shape(scores)), kept, _op.GatherND(scores, kept))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.fulgurite_onnx.stretch.default: _stretch,
    torch.ops.fulgurite_onnx.after_nms.default: _after_nms,
}
