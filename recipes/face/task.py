"""Train an embedding through a margin head, and verify it on identities that it has not seen."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim import Optimizer

from fulgurite import MarginSoftmaxLoss, MixedLabels

from ..config.instantiate import blame
from ..training.image_task import ImageTask
from ..training.mixing import heavier_labels, mean_loss
from .head import HeadBuilder
from .metrics import Scorer, monitor_of
from .validation.sets import ValidationSet


class FaceTask(ImageTask):
    """The checkpoint's weights are ``backbone.*`` and ``head.centers``.

    ``head`` may be an outline on the meta device. Training then builds the real one, or this rank's slice
    of it, straight on its device, and evaluation does without.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        backbone: nn.Module,
        head: MarginSoftmaxLoss,
        head_builder: HeadBuilder,
        sets: Sequence[ValidationSet],
        scorer: Scorer,
    ) -> None:
        super().__init__(config, backbone)
        self.head, self.sets, self.scorer = head, sets, scorer
        self.monitor = f"val/{monitor_of(sets)}"
        self._head_builder = head_builder
        self._sums: list[Tensor] = []  # of raw embeddings, for each set
        self._targets: list[tuple[Tensor, Tensor, Tensor]] = []  # each loader's sums, rows and weights

    def setup(self, stage: str) -> None:
        """Lightning calls this once the ranks know each other, and before it restores the weights."""
        if stage != "fit":
            del self.head
        elif self.head.centers.is_meta:
            with self.trainer.strategy.root_device:
                self.head = self._head_builder.build(self.head.num_classes)

    def build_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
        if self._head_builder.optimizer is None:
            return super().build_optimizer(groups)
        for group in groups:
            group["params"] = [weight for weight in group["params"] if weight is not self.head.centers]
        with blame("optimizer"):
            return self._head_builder.optimizer(self.head, backbone=super().build_optimizer(groups))

    def forward(self, images: Tensor) -> Tensor:
        """Unit embeddings of normalised images, ``[B, D]``."""
        return normalize(self._raw(images))

    def _raw(self, images: Tensor) -> Tensor:
        """Each image's embedding and, with ``mirror``, its mirror's, added."""
        raw = self.backbone(images).float()
        return raw + self.backbone(images.flip(3)).float() if self.config["mirror"] else raw

    def training_step(self, batch: tuple[Tensor, Tensor | MixedLabels]) -> dict[str, Tensor]:
        images, labels = batch
        embeddings = self.backbone(images)
        outputs = {"loss": mean_loss(self.head, embeddings, labels)}
        if self.is_logging_step():
            _, classes = self.head.predict(embeddings.detach())
            outputs["accuracy"] = (classes[:, 0] == heavier_labels(labels)).float().mean()
        return outputs

    def on_validation_epoch_start(self) -> None:
        size, device = self.config["backbone"]["embedding_size"], self.device
        self._sums = [torch.zeros(each.rows, size, dtype=torch.float32, device=device) for each in self.sets]
        self._targets = [
            (sums, part.rows.to(device), part.weights.to(device, torch.float32))
            for sums, measured in zip(self._sums, self.sets, strict=True)
            for part in measured.parts
        ]

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        (images, index), (sums, rows, weights) = batch, self._targets[dataloader_idx]
        sums.index_put_((rows[index],), self._raw(images) * weights[index, None], accumulate=True)

    def on_validation_epoch_end(self) -> None:
        # Each image is embedded by one rank alone.
        embeddings = [normalize(self.trainer.strategy.reduce(sums, reduce_op="sum")) for sums in self._sums]
        self._sums, self._targets = [], []
        self.log_report(self.scorer.score_sets(self.sets, embeddings))
