"""torchvision's RoI operators in ONNX. Releases of onnxscript lack them, or misread their arguments."""

from collections.abc import Callable
from typing import Any

import onnx
import torch
import torchvision  # noqa: F401 (registers the operators)
from onnxscript import opset18

_op: Any = opset18


def _roi_align(
    features: Any, rois: Any, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Any:
    return _op.RoiAlign(
        features,
        _op.Gather(rois, _op.Constant(value_ints=[1, 2, 3, 4]), axis=1),
        _op.Cast(_op.Gather(rois, _op.Constant(value_int=0), axis=1), to=onnx.TensorProto.INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(samples, 0),
        spatial_scale=scale,
    )


def _roi_pool(features: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    """Translate ``roi_pool``. Its second result, each maximum's place, serves only the gradient."""
    pooled = _op.MaxRoiPool(features, rois, pooled_shape=(height, width), spatial_scale=scale)
    return pooled, _op.Cast(pooled, to=onnx.TensorProto.INT32)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.torchvision.roi_align.default: _roi_align,
    torch.ops.torchvision.roi_pool.default: _roi_pool,
}
