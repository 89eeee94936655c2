"""DINOv2's patch features, from weights in the layout of the Hugging Face Hub."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...config.overrides import expand_home
from ...errors import UserError
from .trunk import Trunk

_HEAD_WIDTH = 64
_FEATURE_STD = 3  # about that of the features, which the heads expect near 1
# Not cuDNN's, which builds a plan for each new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_TIMM_NAMES = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


class Dinov2(Trunk):
    """A DINOv2 backbone, small, base or large, for images of any shape.

    Args:
        name: A model on the Hub, or a folder with its ``config.json`` and ``model.safetensors``.
        weights: The state of an earlier instance's ``vit``. With it nothing is read or downloaded.
    """

    def __init__(
        self,
        name: str = "facebook/dinov2-small",
        *,
        frozen: bool = True,
        lr_factor: float = 0.02,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        from timm.models.vision_transformer import VisionTransformer

        super().__init__(frozen=frozen, lr_factor=lr_factor)
        state = weights or _published(name)
        self.channels, _, self.stride, _ = state["patch_embed.proj.weight"].shape
        self.vit: Any = VisionTransformer(
            img_size=math.isqrt(state["pos_embed"].shape[1] - 1) * self.stride,
            patch_size=self.stride,
            embed_dim=self.channels,
            depth=sum(key.endswith("ls1.gamma") for key in state),
            num_heads=self.channels // _HEAD_WIDTH,
            init_values=1.0,
            num_classes=0,
            weight_init="skip",
        )
        self.vit.load_state_dict(state)
        self.requires_grad_(not frozen)

    def forward(self, images: Tensor) -> Tensor:
        vit = self.vit
        # As a product, since cuDNN would plan this convolution and its gradients anew for each shape.
        layer = vit.patch_embed.proj
        tiles = images.unfold(2, self.stride, self.stride).unfold(3, self.stride, self.stride)
        pixels = tiles.permute(0, 2, 3, 1, 4, 5).flatten(3)
        patches = F.linear(pixels, layer.weight.flatten(1), layer.bias).permute(0, 3, 1, 2)
        grid = patches.shape[2:]
        positions = vit.pos_embed[:, 1:].mT.unflatten(2, vit.patch_embed.grid_size).contiguous()
        # torch's bicubic kernel has a thread for each output pixel, which leaves a GPU idle at this size.
        rows = _bicubic(positions.shape[2], grid[0], positions)
        columns = _bicubic(positions.shape[3], grid[1], positions)
        with torch.autocast(images.device.type, enabled=False):
            patches = patches + rows @ positions @ columns.T
        first = (vit.cls_token + vit.pos_embed[:, :1]).expand(len(images), -1, -1)
        with sdpa_kernel(_ATTENTION):
            tokens = vit.norm(vit.blocks(torch.cat([first, patches.flatten(2).mT], 1)))
        return (tokens[:, 1:] / _FEATURE_STD).mT.unflatten(2, grid)


def _bicubic(before: int, after: int, like: Tensor) -> Tensor:
    """The ``[after, before]`` matrix that resizes one axis."""
    identity = torch.eye(before, dtype=like.dtype, device=like.device)
    return F.interpolate(identity[None, None], (after, before), mode="bicubic")[0, 0]


def _published(name: str) -> dict[str, Tensor]:
    """Load the Hub's weights under timm's names, which unlike those of ``transformers`` are stable."""
    from safetensors.torch import load_file

    try:
        config = json.loads(_find(name, "config.json").read_bytes())
        suits = config["model_type"] == "dinov2" and not config.get("use_swiglu_ffn")
        if not suits or config["hidden_size"] != config["num_attention_heads"] * _HEAD_WIDTH:
            raise ValueError("it is not DINOv2 small, base or large, without registers")
        published = load_file(_find(name, "model.safetensors"))
    except Exception as error:  # a download fails with the types of whichever HTTP client the Hub uses
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load backbone.name={name}: {reason}\nGive a model on the Hugging Face Hub, which needs "
            "the network once, or a folder with its config.json and model.safetensors."
        ) from error
    state = {}
    for key, weight in published.items():
        key = key.removeprefix("dinov2.")
        for pattern, replacement in _TIMM_NAMES.items():
            key = re.sub(pattern, replacement, key)
        state[key] = weight
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    return {key: x for key, x in state.items() if not key.startswith(("embeddings.", "classifier."))}


def _find(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    folder = expand_home(name)
    return folder / file if folder.is_dir() else Path(hf_hub_download(name, file))
