"""The detection head: all that follows the backbone, with its losses and its test-time scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...config.instantiate import blame, build
from .cscm import CSCMHead
from .refinement import DELTA_STD, Refinement
from .regions import Regions, Tags, decode_boxes
from .streams import Outputs, SplitLinear, TwoStreams
from .trunk import Trunk


class Detector(nn.Module):
    """WSDDN, CSCM and refinement, from the ``model``, ``cscm``, ``refinement`` and ``solver`` settings.

    Attributes:
        thresholds: Each class's least score for ``predict``, ``[C]``, as the last validation chose them.
        category_ids: Each class's id in COCO files, ``[C]``.
    """

    thresholds: Tensor
    category_ids: Tensor

    def __init__(self, config: Mapping[str, Any], trunk: Trunk, num_classes: int) -> None:
        super().__init__()
        self.solver = config["solver"]
        self.refinement: Refinement = build("refinement", config["refinement"], Refinement)
        split_output = self.solver["refinement_lr_factor"] != 1
        with blame("model"):
            self.streams = TwoStreams(
                config["model"], trunk, num_classes, self.refinement.heads, split_output
            )
        self.context: CSCMHead = build(
            "cscm",
            config["cscm"],
            CSCMHead,
            channels=trunk.channels,
            num_classes=num_classes,
            has_attention=trunk.has_attention,
        )
        self.register_buffer("thresholds", torch.full((num_classes,), 0.5))
        self.register_buffer("category_ids", torch.arange(1, num_classes + 1))

    def lr_factors(self) -> dict[nn.Module, float]:
        """The parts that learn at another rate than ``optimizer.lr``, and their rates over it."""
        factors: dict[nn.Module, float] = {self.context: self.context.lr_factor}
        if isinstance(output := self.streams.output, SplitLinear):
            factors[output.refinement] = self.solver["refinement_lr_factor"]
        return factors

    @property
    def is_refined(self) -> bool:
        """Whether the refinement heads have learned anything. Until then the two streams answer."""
        return self.refinement.heads > 0 and self.context.weighting.batches_seen > self.refinement.start_batch

    def forward(
        self,
        features: Sequence[Tensor],
        regions: Regions,
        tags: Tags,
        images: Sequence[Tensor] = (),
        *,
        with_diagnostics: bool = False,
    ) -> dict[str, Tensor]:
        """Give ``loss``, its parts and, if asked, CSCM's diagnostics. ``images`` serve the gradient map."""
        outputs = self.streams(features, regions)
        losses, cscm = self.context(outputs.scores, features, images, regions, tags)
        if self.solver["tag_loss"] == "mean":
            losses["tag_loss"] = losses["tag_loss"] / self.streams.num_classes
        if self.is_refined:  # the count now includes this batch
            losses |= self.refinement.losses(outputs, cscm, regions, tags)
        metrics = {"loss": torch.stack(list(losses.values())).sum()}
        metrics |= {name: part.detach() for name, part in losses.items()}
        if with_diagnostics and cscm:
            metrics |= self.context.diagnostics(cscm, regions, tags)
        return metrics

    def score(self, features: Sequence[Tensor], regions: Regions) -> tuple[Tensor, Tensor]:
        """Give the scores ``[B, R, C]`` and the regressed boxes ``[B, R, 4]``, averaged over the heads."""
        return self.postprocess(self.streams(features, regions), regions)

    def score_tagged(self, features: Sequence[Tensor], regions: Regions, tags: Tags) -> tuple[Tensor, Tensor]:
        """As ``score``, for the present classes alone and with the guidance that chooses pseudo-boxes.

        Proposals that have a confidence are a segmenter's, and tighter than their regression.
        """
        scores, boxes = self.score(features, regions)
        scores = scores * tags.labels[:, None]
        cscm = self.context.inspect(scores, features, (), regions, tags) if self.context.learned else None
        if (guidance := self.refinement.guidance(cscm, regions, tags)) is not None:
            guided = tags.select(scores) * guidance
            scores = scores.scatter(2, tags.classes[:, None].expand_as(guided), guided)
        return scores, boxes if regions.confidence is None else regions.boxes

    def postprocess(self, outputs: Outputs, regions: Regions) -> tuple[Tensor, Tensor]:
        """Average the refinement heads' scores, and decode their boxes."""
        if not self.is_refined:
            return outputs.scores, regions.boxes
        scores = outputs.logits.softmax(3).mean(1)[..., :-1] * regions.valid[..., None]
        if not self.refinement.regression:
            return scores, regions.boxes
        moved = decode_boxes(regions.boxes, outputs.deltas.mean(1) * DELTA_STD)
        return scores, moved.where((moved[..., 2:] > moved[..., :2]).all(2, keepdim=True), regions.boxes)
