"""An ONNX embedder as a checkpoint: to run as it is or, if it is an IResNet, to train further."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..backbones import IResNet
from ..backbones.onnx_embedder import OnnxEmbedder
from ..data.lfs import refuse_lfs_pointer
from ..errors import UserError
from ..system.hub import sha256_of
from ..system.out_of_memory import is_out_of_memory
from .checkpoint import Checkpoint, bare_checkpoint
from .onnx_iresnet import Graph, NotAnIResNetError, iresnet_depth, iresnet_weights
from .preprocess import Preprocess
from .thresholds import exported_threshold

NOTES = "fulgurite"  # the key of an exported file's own description, among its metadata
SFACE_SHA256 = "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79"
_SFACE_THRESHOLD = 0.363  # OpenCV's
_INSIGHTFACE_NAMES = ("w600k_r50", "w600k_mbf", "glintr100")  # the embedders of its model packs
_MBF_START = [(128, 3, 3, 3), (128, 2, 3, 3)]  # arcface_torch's MobileFaceNet alone has groups of two
_FACE, _NARROW_FACE = (112, 112), (112, 96)
_TOLERANCE = 1e-2  # between unit embeddings; a file in float16 comes to a few 1e-3


def read_onnx(path: Path, *, to_train: bool) -> Checkpoint:
    """Open the file, refuse one that is no embedder, and find out what can be known of its input."""
    model = _load(path)
    network, graph = OnnxEmbedder(path, model), Graph(model.graph)
    if network.size or network.takes(_FACE):
        network.try_out(network.size or _FACE)
    values: dict[str, Any] = {}
    if network.size:  # an aligned 112×112 crop is cut to 112×96, never squeezed
        fit = "crop" if network.size == _NARROW_FACE else "stretch"
        values = {"data.image_size": list(network.size), "data.fit": fit}
    threshold = None
    if sha256_of(path) == SFACE_SHA256:
        preprocess, threshold = Preprocess(0.0, 1 / 255, False), _SFACE_THRESHOLD
        values["data.kind"] = "crops"
    elif about := _export_description(path, model, network.size):
        steps, threshold = about["preprocessing"], exported_threshold(about.get("thresholds"))
        mean, std = ([level / 255 for level in steps[key]] for key in ("mean", "std"))
        preprocess = Preprocess(mean, std, False)
        values |= {"data.fit": steps["fit"], "mirror": about.get("mirror", True)}
        values |= {"data.kind": about.get("kind", "other"), "data.align": about.get("align", "auto")}
    else:
        preprocess = _of_insightface(path, graph, network.size)
        if network.takes_bytes:  # no other scale survives the rounding
            preprocess = replace(preprocess, mean=0.0, std=1 / 255)
        if network.takes_grey:
            preprocess = replace(preprocess, bgr=False)
        values["data.kind"] = "crops" if network.size in (_FACE, _NARROW_FACE) else None
    if not to_train:
        checkpoint = bare_checkpoint(path, network.state_dict(), None, values)
        return replace(checkpoint, network=network, preprocess=preprocess, stored_threshold=threshold)
    shift, scale = graph.inner_normalization() or (0.0, 1.0)
    depth, weights = _as_iresnet(graph, network, shift, scale)
    values["backbone.embedding_size"] = network.embedding_size
    checkpoint = bare_checkpoint(path, weights, f"iresnet{depth}", values)
    return replace(checkpoint, preprocess=replace(preprocess, shift=shift, scale=scale))


def _load(path: Path) -> onnx.ModelProto:
    refuse_lfs_pointer(path)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except Exception as error:  # damage surfaces as any of several types
        if is_out_of_memory(error):
            raise
        model = onnx.ModelProto()
    if not model.graph.output:
        raise UserError(f"{path} is cut short, damaged or not an ONNX model. Copy or download it again.")
    locations = (each.value for weight in model.graph.initializer for each in weight.external_data[:1])
    other = next(locations, "another file")[:200]
    try:
        onnx.load_external_data_for_model(model, str(path.parent))  # which keeps within that folder
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise UserError(
            f"{path} keeps its weights in {other}, which is missing, cut short, a link or outside its "
            "folder.\nCopy both into one folder, as plain files."
        ) from error
    return model


def _export_description(
    path: Path, model: onnx.ModelProto, size: tuple[int, int] | None
) -> dict[str, Any] | None:
    """What ``export`` noted in the file, or else the JSON that it wrote beside it."""
    noted = {entry.key: entry.value for entry in model.metadata_props}.get(NOTES)
    with suppress(OSError, ValueError):
        match about := json.loads(noted or path.with_suffix(".json").read_bytes()):
            case {"version": int(version), "preprocessing": dict()} if version > 1:
                raise UserError(f"The description of {path} has version {version}. Upgrade fulgurite.")
            case {"recipe": str(recipe), "onnx": dict(), "class_names": list()}:
                raise UserError(
                    f"{path} is no embedder: it scores the classes of recipe={recipe}.\n"
                    "Give the run's folder or the .ckpt file that it came from."
                )
            case {
                "version": 1,
                "preprocessing": {"mean": mean, "std": std, "fit": str(), "size": list(stated)},
            } if tuple(stated) == size and _are_levels(mean) and _are_levels(std) and min(std) > 0:
                return about
    return None


def _are_levels(values: Any) -> bool:
    """Whether it is a number each for red, green and blue."""
    is_three = isinstance(values, list) and len(values) == 3
    return is_three and all(isinstance(each, int | float) and math.isfinite(each) for each in values)


def _of_insightface(path: Path, graph: Graph, size: tuple[int, int] | None) -> Preprocess:
    """Nothing is known of any other file: an AdaFace in ONNX, for one, looks much the same and takes BGR."""
    if size not in (_FACE, _NARROW_FACE):
        return Preprocess()
    if inner := graph.inner_normalization():
        is_mxnet = 127 <= inner[0] <= 128 and 127 <= 1 / (inner[1] or 1) <= 128
        return Preprocess(0.0, 1 / 255, False, "insightface") if is_mxnet else Preprocess()
    is_known = (
        path.stem in _INSIGHTFACE_NAMES or graph.kernel_shapes()[:2] == _MBF_START or iresnet_depth(graph)
    )
    if size == _FACE and is_known and graph.starts_with_a_convolution():
        return Preprocess(0.5, 0.5, False, "insightface")
    return Preprocess()


def _as_iresnet(
    graph: Graph, network: OnnxEmbedder, shift: float, scale: float
) -> tuple[int, dict[str, Tensor]]:
    """The depth and the weights, which must give what onnxruntime does."""
    try:
        if not (depth := iresnet_depth(graph)):
            raise NotAnIResNetError("its convolutions are not those of an IResNet")
        weights, size = iresnet_weights(graph, depth), network.size or _FACE
        with torch.device("meta"):
            backbone = IResNet(depth, embedding_size=network.embedding_size, image_size=size)
        backbone.load_state_dict(weights, assign=True)
        image = torch.rand(1, 3, *size, generator=torch.Generator().manual_seed(0)) * 2 - 1
        with torch.no_grad():
            error = normalize(backbone.eval()(image)).dist(normalize(network(image / scale + shift)))
        if not error <= _TOLERANCE:
            raise NotAnIResNetError("an IResNet with its weights gives other embeddings")
    except (NotAnIResNetError, RuntimeError, ValueError) as error:  # the last two come of other shapes
        reason = error if isinstance(error, NotAnIResNetError) else "its weights do not fit an IResNet"
        raise UserError(
            f"{network.path} cannot be trained further: {reason}.\n"
            "Give the PyTorch weights that it came from. As checkpoint=, it runs as it is."
        ) from error
    return depth, weights
