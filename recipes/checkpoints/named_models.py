"""The models that are given by name, and downloaded: OpenCV's SFace, and timm's."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import torch

from ..backbones.timm_models import create_timm_model
from ..errors import UserError
from ..system.hub import HubError, fetch
from .checkpoint import Checkpoint, bare_checkpoint
from .preprocess import Preprocess

log = logging.getLogger(__name__)

SFACE = "sface"
_SFACE_REPOSITORY, _SFACE_FILE = "opencv/face_recognition_sface", "face_recognition_sface_2021dec.onnx"
_TIMM_NAME = re.compile(r"(timm/)?[a-z]\w+(\.(?!(pt|pth|ckpt|onnx|safetensors)$)[\w-]+)?")


def is_model_name(text: str) -> bool:
    """Whether it names a model to download. A file or folder of that name comes first."""
    if not _TIMM_NAME.fullmatch(text.lower()) or Path(text).exists():
        return False
    if text.lower() == SFACE:
        return True
    import timm  # seconds

    return timm.is_model_pretrained(text.removeprefix("timm/"))


def open_named_model(name: str) -> Checkpoint:
    if name.lower() != SFACE:
        return replace(_timm_model(name), name=name)
    from .onnx_models import SFACE_SHA256, read_onnx  # loads onnx

    try:
        path = fetch(_SFACE_REPOSITORY, _SFACE_FILE, SFACE_SHA256)
    except HubError as error:
        raise UserError(
            f"Cannot fetch SFace, which needs the network once: {error}\n"
            f"Download {_SFACE_FILE} from huggingface.co/{_SFACE_REPOSITORY}, and give it as checkpoint=."
        ) from error
    return replace(read_onnx(path, to_train=False), name=name)


def _timm_model(name: str) -> Checkpoint:
    """Its pooled features are the embedding: the layers that ``TimmEmbedder`` adds start as the identity."""
    log.warning("%s is no file here, so it is taken as timm's model, which has not learnt faces.", name)
    with torch.random.fork_rng(devices=[]):
        trunk = create_timm_model(name, pretrained=True).eval()
    about = trunk.pretrained_cfg
    channels, *size = about["input_size"]
    with torch.no_grad():
        width = trunk(torch.zeros(1, channels, *size)).shape[1]
    weights = {f"trunk.{key}": weight for key, weight in trunk.state_dict().items()}
    weights |= {f"features.{key}": each for key, each in torch.nn.BatchNorm1d(width).state_dict().items()}
    weights["fc.weight"] = torch.eye(width)
    values = {"backbone.name": name, "backbone.embedding_size": width, "data.image_size": size}
    mean, std = list(about["mean"]), list(about["std"])
    return replace(
        bare_checkpoint(Path(name), weights, "timm", values), preprocess=Preprocess(mean, std, False)
    )
