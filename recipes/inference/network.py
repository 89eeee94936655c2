"""A checkpoint's backbone with its preprocessing, for inference."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.nn.functional import normalize

from fulgurite import Augment
from fulgurite.data.images.rgb8 import DECODING

from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..errors import UserError
from ..training.components import build_augment, build_backbone
from ..training.trainer import build_trainer

_AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Network(nn.Module):
    """Maps uint8 images ``[N, 3, H, W]`` of ``image_sizes.decoded`` to embeddings, as validation does.

    The head is neither built nor read: the checkpoint is mapped, and the centres' pages stay untouched.

    Attributes:
        stored_threshold: The cosine above which two faces are one person, if the model states one.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        assert plan.checkpoint
        self.image_sizes = ImageSizes.of(plan.config)
        with torch.random.fork_rng(devices=[]):  # the first weights are drawn only to be replaced
            self.backbone = build_backbone(plan, image_size=self.image_sizes.model_input)
        plan.checkpoint.load_backbone(self.backbone)
        self.augment: Augment = build_augment(plan, self.image_sizes, backbone=self.backbone)
        self.embedding_size: int = plan.config["backbone"]["embedding_size"]
        self.mirror: bool = plan.config.get("mirror", False)
        self.stored_threshold = plan.checkpoint.stored_threshold
        # What changes the embeddings, and shows in no weight.
        self._unseen = [plan.config["backbone"].get("heads"), getattr(self.backbone, "bgr", False)]
        self._precision = "32-true"
        self.eval().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers())).device

    @property
    def fingerprint(self) -> str:
        """Text that differs whenever the embeddings would, wherever the file lies and the network runs."""
        steps = {key: value for key, value in self.preprocessing().items() if key != "decoding"}
        about = json.dumps([self._weights_digest, steps, self.mirror, self._unseen], sort_keys=True)
        return hashlib.sha256(about.encode()).hexdigest()

    @cached_property
    def _weights_digest(self) -> str:
        digest = hashlib.sha256()
        for name, weight in sorted(self.backbone.state_dict().items()):
            if not name.endswith("num_batches_tracked"):
                digest.update(weight.float().numpy(force=True).tobytes())
        return digest.hexdigest()

    def place(self, node: Mapping[str, Any]) -> None:
        """Move to the first device that the ``trainer`` settings choose. No precision means float32."""
        trainer = one_device_trainer({**node, "precision": node["precision"] or "32-true"})
        if trainer.precision not in _AUTOCAST:
            raise UserError(f"trainer.precision={node['precision']} must be one of {', '.join(_AUTOCAST)}.")
        self._precision = trainer.precision
        self.to(trainer.strategy.root_device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: Tensor, mirror: bool = False) -> Tensor:
        """Embed to float32 ``[N, D]`` on the network's device. With ``mirror``, the mirror's is added."""
        images = self.augment(pixels.to(self.device))
        with autocast(self.device, self._precision):
            embeddings = self.backbone(images).float()
            return embeddings + self.backbone(images.flip(3)).float() if mirror else embeddings

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """Unit embeddings of uint8 ``[N, H, W, 3]``, mirrored as the settings say."""
        return normalize(self(torch.from_numpy(pixels).permute(0, 3, 1, 2), self.mirror)).cpu().numpy()

    def preprocessing(self) -> dict[str, Any]:
        """Describe the preprocessing, for another program to follow."""
        decoded, size = self.image_sizes.decoded, self.image_sizes.model_input
        then = None if decoded == size else "resize" if self.augment.resize else "center"
        sizes = {"fit": self.image_sizes.fit, "fit_size": list(decoded), "then": then, "size": list(size)}
        return (
            sizes | {"antialias": then == "resize" and self.augment.antialias} | normalization(self.augment)
        )


def autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = _AUTOCAST[precision]
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def one_device_trainer(node: Mapping[str, Any]) -> Trainer:
    """A Trainer that only tells the device and the precision of the ``trainer`` settings."""
    trainer = build_trainer({**node, "max_epochs": 1, "strategy": "auto"})
    if trainer.num_devices > 1:
        raise UserError(
            f"trainer.devices={node['devices']} gives {trainer.num_devices} devices, and this command uses "
            "one.\nChoose it with trainer.devices=[N]. To use several, give each a part of the images."
        )
    return trainer


def normalization(augment: Augment) -> dict[str, Any]:
    """Describe the model's input, with ``mean`` and ``std`` for pixels from 0 to 255."""
    mean, std = (
        (np.broadcast_to(values, 3) * 255.0).round(6).tolist()
        for values in (augment.mean or 0, augment.std or 1)
    )
    form = {"decoding": DECODING, "color": "RGB", "layout": "NCHW", "dtype": "float32"}
    return form | {"mean": mean, "std": std}
