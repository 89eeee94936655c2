"""``fulgurite export``: a face model in the files that insightface and arcface_torch take."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

from fulgurite._compat.torch import state_dict_metadata

from ...checkpoints.onnx_models import NOTES
from ...checkpoints.thresholds import exported_threshold
from ...config.planning import Plan
from ...errors import UserError
from ...inference.inputs import alignment_of
from ...inference.network import Network
from ...inference.onnx_export import DESCRIPTION, MODEL, checked_opset, export_images_model
from ...inference.onnx_resize import ExportableResize
from ...inference.results import results, write_description
from .thresholds import measure_thresholds

log = logging.getLogger(__name__)

WEIGHTS = "backbone.pt"
_INSIGHTFACE_LEVELS = [127.5] * 3  # its mean, and its deviation too


def export(plan: Plan) -> None:
    """Write the ONNX model and the weights. Thresholds come first, so that bad data is told at once."""
    opset = checked_opset(plan)
    if plan.checkpoint and plan.checkpoint.network is not None:
        raise UserError(f"{plan.checkpoint.path} is ONNX already. To measure it, use `fulgurite eval`.")
    with results(plan, (MODEL, WEIGHTS, DESCRIPTION)) as folder:
        network = Network(plan)
        thresholds = measure_thresholds(plan, network)
        backbone = network.backbone.cpu()
        for weight in backbone.parameters():  # contiguous() would leave a 1×1 kernel's strides as they are
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        model, preprocessing, size = backbone, network.preprocessing(), network.image_sizes.decoded
        if preprocessing["then"]:  # in the graph, since insightface and its like only resize once
            model = torch.nn.Sequential(ExportableResize(network), backbone)
            preprocessing |= {"then": None, "size": list(size)}
        about = {
            "onnx": export_images_model(model, folder / MODEL, opset, size, "embedding"),
            "backbone": plan.choices["backbone"],
            "preprocessing": preprocessing,
            "mirror": network.mirror,
            "thresholds": thresholds,
        }
        notes = {key: about[key] for key in ("preprocessing", "mirror", "thresholds")}
        notes |= {"align": plan.config["data"]["align"], "kind": alignment_of(plan).trained_on}
        _note_in_model(folder / MODEL, notes)
        _save_weights(folder / WEIGHTS, plan, network, exported_threshold(thresholds))
        write_description(folder / DESCRIPTION, plan, about)
        _warn_where_insightface_differs(preprocessing)


def _note_in_model(file: Path, notes: dict[str, Any]) -> None:
    """So that the file describes itself wherever it is copied. Protobuf merges what is appended."""
    entry = onnx.StringStringEntryProto(key=NOTES, value=json.dumps({"version": 1} | notes))
    with file.open("ab") as stream:
        stream.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def _save_weights(file: Path, plan: Plan, network: Network, threshold: float | None) -> None:
    """Save a state dict. What its shapes cannot tell goes into its metadata, which loaders pass over."""
    values = {key: value for key, value in plan.saved()["values"].items() if key.startswith("backbone.")}
    values |= {
        "mirror": network.mirror,
        "data.image_size": list(network.image_sizes.decoded),
        "data.fit": network.image_sizes.fit,
        "data.align": plan.config["data"]["align"],
        "data.kind": alignment_of(plan).trained_on,
        "augment.resize": network.augment.resize,
        "augment.antialias": network.augment.antialias,
        **{f"augment.{key}": plan.config["augment"][key] for key in ("size", "mean", "std")},
    }
    state: Any = network.backbone.state_dict()
    notes: dict[str, Any] = {"format": 1, "backbone": plan.choices["backbone"], "values": values}
    notes["threshold"] = threshold
    if plan.checkpoint and (record := plan.checkpoint.trained_on):  # the file is handed on: no names
        notes["trained_on"] = replace(record, people=record.people[:0]).state()
    state_dict_metadata(state)["fulgurite"] = notes
    with file.open("xb") as stream:  # given a path, torch reports a full disk as a RuntimeError
        torch.save(state, stream)


def _warn_where_insightface_differs(preprocessing: dict[str, Any]) -> None:
    mean, std, (height, width) = (preprocessing[key] for key in ("mean", "std", "size"))
    if not mean == std == _INSIGHTFACE_LEVELS:
        log.warning("This model needs mean %s and std %s, where insightface applies 127.5.", mean, std)
    if (height, width) != (112, 112):
        log.info("insightface's get_model expects 112×112, not %d×%d. Use its ArcFaceONNX.", height, width)
