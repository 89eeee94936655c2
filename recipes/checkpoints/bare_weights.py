"""A backbone's weights with nothing around them, as in arcface_torch's ``backbone.pt``."""

import math
import re
from collections.abc import Mapping

from torch import Tensor

from fulgurite.models.iresnet import BLOCKS_PER_STAGE

# In a folder. The second is that of arcface_torch's published models.
BARE_NAMES = ("backbone.pt", "backbone.pth", "model.pt", "model.safetensors", "pretrained_model/model.pt")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # of DDP and torch.compile


def bare_weights(content: object) -> dict[str, Tensor] | None:
    """The state dict that a loaded file is, or holds as arcface_torch's ``checkpoint_gpu_0.pt`` does."""
    if isinstance(content, dict):
        content = content.get("state_dict_backbone", content)
    if not isinstance(content, dict) or not content:
        return None
    if not all(isinstance(name, str) and isinstance(weight, Tensor) for name, weight in content.items()):
        return None
    return {_WRAPPERS.sub("", name): weight for name, weight in content.items()}


def recognise(weights: Mapping[str, Tensor]) -> tuple[str, int] | None:
    """The option of the ``backbone`` group that has such keys, and its embedding size."""
    if "conv_sep.layers.0.weight" in weights and "features.layers.3.weight" in weights:
        return "mobilefacenet", weights["features.layers.3.weight"].numel()
    blocks = tuple(
        sum(bool(re.fullmatch(rf"layer{stage}\.\d+\.prelu\.weight", name)) for name in weights)
        for stage in (1, 2, 3, 4)
    )
    if not any(blocks) or "fc.bias" not in weights:
        return None
    # The nearest depth, so that loading can name what is missing or extra.
    depth = min(BLOCKS_PER_STAGE, key=lambda depth: math.dist(BLOCKS_PER_STAGE[depth], blocks))
    return f"iresnet{depth}", weights["fc.bias"].numel()
