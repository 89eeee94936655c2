"""A vision transformer for faces, with the state-dict keys of arcface_torch's ``vit_t`` to ``vit_h``."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        query, key, value = parts
        return self.proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), _Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, hidden), act=nn.ReLU6(), fc2=nn.Linear(hidden, width))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    """Map images ``[B, 3, H, W]`` to embeddings ``[B, embedding_size]``, from all tokens side by side.

    Args:
        embedding_size: Width of the output.
        image_size: ``(H, W)``. Rows and columns beyond the last whole patch are not seen.
        patch_size: A patch's side in pixels.
        width: Of a token.
        depth: The number of blocks.
        heads: Of the attention. No weight's shape tells it.
        mlp_ratio: A block's hidden width over ``width``.
    """

    def __init__(
        self,
        *,
        embedding_size: int = 512,
        image_size: tuple[int, int] = (112, 112),
        patch_size: int = 9,
        width: int = 256,
        depth: int = 12,
        heads: int = 8,
        mlp_ratio: float = 4.0,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"heads={heads} must divide width={width}.")
        if not 1 <= patch_size <= min(image_size):
            raise ValueError(f"patch_size={patch_size} must be from 1 to the images' {min(image_size)}.")
        tokens, hidden = math.prod(side // patch_size for side in image_size), round(width * mlp_ratio)
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, patch_size, patch_size)))
        self.pos_embed = nn.Parameter(torch.randn(1, tokens, width) * 0.02)
        self.register_buffer("mask_token", torch.zeros(1, 1, width))  # unused, but arcface_torch loads it
        self.blocks = nn.Sequential(*(_Block(width, heads, hidden) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.feature = nn.Sequential(
            nn.Linear(tokens * width, width, bias=False),
            nn.BatchNorm1d(width, eps=2e-5),
            nn.Linear(width, embedding_size, bias=False),
            nn.BatchNorm1d(embedding_size, eps=2e-5),
        )

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patch_embed(images).flatten(2).transpose(1, 2) + self.pos_embed
        return self.feature(self.norm(self.blocks(tokens)).flatten(1))
