"""DINOv2's patch features, from weights in the layout of the Hugging Face Hub."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .hub import CONFIG, WEIGHTS, loading, model_file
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

    has_attention = True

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
        first = (vit.cls_token + vit.pos_embed[:, :1]).expand(images.shape[0], -1, -1)
        with sdpa_kernel(_ATTENTION):
            tokens = vit.norm(vit.blocks(torch.cat([first, patches.flatten(2).mT], 1)))
        return (tokens[:, 1:] / _FEATURE_STD).mT.unflatten(2, grid)

    def with_attention(self, images: Tensor) -> tuple[Tensor, Tensor]:
        projections = []
        with self.vit.blocks[-1].attn.qkv.register_forward_hook(lambda *call: projections.append(call[2])):
            features = self(images)
        queries, keys, _ = projections[0].float().unflatten(2, (3, -1, _HEAD_WIDTH)).unbind(2)
        attention = ((queries[:, :1] * keys).sum(3) / _HEAD_WIDTH**0.5).softmax(1)[:, 1:].mean(2)
        return features, attention.unflatten(1, features.shape[2:])


def _bicubic(before: int, after: int, like: Tensor) -> Tensor:
    """The ``[after, before]`` matrix that resizes one axis."""
    identity = torch.eye(before, dtype=like.dtype, device=like.device)
    return F.interpolate(identity[None, None], (after, before), mode="bicubic")[0, 0]


def _published(name: str) -> dict[str, Tensor]:
    """Load the Hub's weights under timm's names, which unlike those of ``transformers`` are stable."""
    from safetensors.torch import load_file

    with loading("backbone.name", name):
        config = json.loads(model_file(name, CONFIG).read_bytes())
        suits = config["model_type"] == "dinov2" and not config.get("use_swiglu_ffn")
        if not suits or config["hidden_size"] != config["num_attention_heads"] * _HEAD_WIDTH:
            raise ValueError("it is not DINOv2 small, base or large, without registers")
        published = load_file(model_file(name, WEIGHTS))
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
