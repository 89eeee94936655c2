"""The PyTorch weights of AdaFace, CVLface and arcface_torch's ViT, known by their keys."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from fulgurite.models.iresnet import BLOCKS_PER_STAGE

from ..backbones.irnet import DEPTHS
from ..errors import UserError
from .bare_weights import bare_weights, recognise
from .preprocess import Preprocess

_CVLFACE, _ADAFACE = ("model.net.", "net."), "model."
_CVLFACE_HEADS = {(8, 512, 12, 5): 8, (8, 512, 24, 3): 16}  # by patch size, width, depth and MLP ratio


class Published(NamedTuple):
    """The option of the ``backbone`` group that takes the ``weights``, and the settings that they need."""

    option: str
    values: dict[str, Any]
    weights: dict[str, Tensor]
    preprocess: Preprocess


def published(content: object, path: Path) -> Published | None:
    """The model in a loaded file, if it is one of these. A Lightning checkpoint's head is left out."""
    if not isinstance(content, dict) or "fulgurite" in content:
        return None
    everything = bare_weights(content.get("state_dict", content)) or {}
    for prefix in (*_CVLFACE, _ADAFACE, ""):
        weights = {
            name.removeprefix(prefix): weight
            for name, weight in everything.items()
            if not (prefix == _ADAFACE and name.startswith("head."))
        }
        is_wrapped = bool(prefix) or "state_dict" in content
        if not any(name.startswith(prefix) for name in everything):
            continue
        if "input_layer.0.weight" in weights and "output_layer.3.weight" in weights:
            option, values = "irnet", _irnet_values(weights, path)
        elif all(name in weights for name in ("patch_embed.proj.weight", "feature.2.weight")):
            option, values = "vit", _vit_values(weights)
            if prefix in _CVLFACE:  # which has one only if it masks
                weights.setdefault("mask_token", torch.zeros(1, 1, values["backbone.width"]))
        elif is_wrapped and (known := recognise(weights)):
            option, values = known[0], {"backbone.embedding_size": known[1]}
        else:
            continue
        return Published(option, values, weights, _preprocess(option, prefix, is_wrapped, path))
    return None


def _preprocess(option: str, prefix: str, is_wrapped: bool, path: Path) -> Preprocess:
    if prefix in _CVLFACE:
        return Preprocess(0.5, 0.5, _cvlface_is_bgr(path), "CVLface")
    if option == "irnet":  # taken out of its checkpoint, it may be AdaFace's BGR or CVLface's RGB
        return Preprocess(0.5, 0.5, True, "AdaFace") if prefix else Preprocess(0.5, 0.5)
    return Preprocess() if is_wrapped else Preprocess(0.5, 0.5, False, "arcface_torch")


def _cvlface_is_bgr(path: Path) -> bool | None:
    """As ``color_space`` says in a config of the model's folder, in the Hub's layout or in a run's."""
    for name in (f"{path.stem}.yaml", "model.yaml", "pretrained_model/model.yaml", "config.json"):
        with suppress(OSError, ValueError, yaml.YAMLError):
            match yaml.safe_load((path.parent / name).read_bytes()):
                case {"color_space": str(order)} | {"conf": {"color_space": str(order)}}:
                    return {"BGR": True, "RGB": False}.get(order.strip().upper())
    return None


def _irnet_values(weights: Mapping[str, Tensor], path: Path) -> dict[str, Any]:
    if "body.0.res_layer.3.weight" in weights and weights["body.0.res_layer.3.weight"].ndim == 4:
        raise UserError(
            f"{path} holds the network of face.evoLVe or InsightFace_Pytorch, which is not AdaFace's.\n"
            "Export it to ONNX with its own code, and give that file."
        )
    blocks, linear = _count(weights, "body"), torch.atleast_2d(weights["output_layer.3.weight"])
    return {
        # The nearest depth, so that loading can name what is missing or extra.
        "backbone.depth": min(DEPTHS, key=lambda depth: abs(sum(BLOCKS_PER_STAGE[depth]) - blocks)),
        "backbone.embedding_size": len(linear),
        "data.image_size": [16 * max(1, math.isqrt(linear.shape[1] // 512))] * 2,
    }


def _vit_values(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    patches, depth = weights["patch_embed.proj.weight"], _count(weights, "blocks")
    width, patch_size = len(patches), patches.shape[-1]
    ratio = len(weights.get("blocks.0.mlp.fc1.weight", range(4 * width))) / width
    heads = 8 if patch_size == 9 else _CVLFACE_HEADS.get((patch_size, width, depth, round(ratio)), "???")
    values = {"patch_size": patch_size, "width": width, "depth": depth, "heads": heads, "mlp_ratio": ratio}
    values["embedding_size"] = len(weights["feature.2.weight"])
    return {f"backbone.{key}": value for key, value in values.items()} | {"data.image_size": [112, 112]}


def _count(weights: Mapping[str, Tensor], sequence: str) -> int:
    return len({match[1] for name in weights if (match := re.match(rf"{sequence}\.(\d+)\.", name))})
