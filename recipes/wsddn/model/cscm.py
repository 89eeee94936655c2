"""The CSCM head: it weights each box by the class maps, and computes the loss on the tags."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from fulgurite import CSCMLoss, CSCMWeighting
from fulgurite.functional import cscm_weights

from .class_maps import LearnedMap, gradient_maps
from .regions import Regions, Tags

_MAX_MAP_SIZE = 2048


class CSCMOutput(NamedTuple):
    """How well each box fits each present class's map.

    Attributes:
        maps: ``[B, K, size, size]``.
        rois: The boxes in the maps' inclusive pixels, after their image's index, ``[B, R, 5]``.
        values: CSCM's weights at a prediction of 1, from −1 to 1, ``[B, R, K]``.
    """

    maps: Tensor
    rois: Tensor
    values: Tensor


class CSCMHead(nn.Module):
    """Built from the ``cscm`` settings. With ``source="none"`` all weights are 1, which is plain WSDDN."""

    def __init__(
        self,
        channels: int,
        num_classes: int,
        has_attention: bool = False,
        *,
        source: Literal["learned", "gradient", "none"] = "learned",
        start_batch: int = 0,
        stop_batch: int | None = None,
        fg_threshold: float = 0.1,
        context_scale: float = 1.8,
        area_sqrt: bool = True,
        map_size: int = 256,
        top_share: float = 0.02,
        bottom_share: float = 0.0,
        smoothing: float = 0.0,
        foreground: bool = False,
        lr_factor: float = 1.0,
    ) -> None:
        super().__init__()
        if not 2 <= map_size <= _MAX_MAP_SIZE:
            raise ValueError(f"map_size must be from 2 to {_MAX_MAP_SIZE}, not {map_size}.")
        if not (0 < top_share <= 1 and 0 <= bottom_share <= 1):
            raise ValueError("top_share must be above 0 and at most 1, and bottom_share from 0 to 1.")
        if smoothing < 0 or lr_factor <= 0:
            raise ValueError("smoothing must be 0 or more, and lr_factor above 0.")
        self.source, self.map_size, self.lr_factor = source, map_size, lr_factor
        self.weighting = CSCMWeighting(
            start_batch=start_batch,
            stop_batch=start_batch if source == "none" else stop_batch,
            fg_threshold=fg_threshold,
            context_scale=context_scale,
            area_sqrt=area_sqrt,
        )
        shape = channels, num_classes, top_share, bottom_share, smoothing, foreground and has_attention
        self.learned = LearnedMap(*shape) if source == "learned" else None
        self.cross_entropy = CSCMLoss()

    @property
    def needs_image_gradient(self) -> bool:
        """Whether the next call needs features that autograd can trace back to ``images``."""
        return self.source == "gradient" and self.weighting.active

    def forward(
        self,
        scores: Tensor,
        features: Sequence[Tensor],
        images: Sequence[Tensor],
        regions: Regions,
        tags: Tags,
    ) -> tuple[dict[str, Tensor], CSCMOutput | None]:
        """Give the losses by name and, within CSCM's range of batches, the maps and weights.

        Args:
            scores: The two streams' product, ``[B, R, C]``.
            features: A ``[channels, h, w]`` for each image.
            images: What they came from, if ``needs_image_gradient``.
        """
        losses, maps, active = {}, None, self.weighting.active
        probabilities = scores.sum(1).gather(1, tags.classes)
        if self.learned:
            logits = self.learned(features)
            losses["map_loss"] = self.learned.loss(logits, features, regions, tags)
            maps = self.learned.maps(logits, features, tags, self.map_size) if active else None
        elif active:
            maps = gradient_maps(probabilities, images, self.map_size)

        rois, present = self._rois(regions), tags.present.float()
        flat = rois.flatten(0, 1)
        values = self.weighting(maps, present, present, flat)[0].view(*rois.shape[:2], -1)
        columns = tags.classes[:, None].expand_as(values)
        changes = (values - 1) * probabilities.detach()[:, None]
        weights = torch.ones_like(scores).scatter_add_(2, columns, changes)
        losses["tag_loss"] = self.cross_entropy(
            scores.flatten(0, 1),
            weights.flatten(0, 1),
            tags.labels,
            torch.zeros_like(tags.labels),
            flat[:, 0],
        )
        return losses, None if maps is None else CSCMOutput(maps, rois, values)

    def inspect(
        self,
        scores: Tensor,
        features: Sequence[Tensor],
        images: Sequence[Tensor],
        regions: Regions,
        tags: Tags,
    ) -> CSCMOutput:
        """The maps and weights for plots and labels, whatever the schedule says. Counts no batch."""
        if self.learned:
            maps = self.learned.maps(self.learned(features), features, tags, self.map_size)
        else:
            maps = gradient_maps(scores.sum(1).gather(1, tags.classes), images, self.map_size)
        rois, present = self._rois(regions), tags.present.float()
        settings = {
            name: getattr(self.weighting, name) for name in ("fg_threshold", "context_scale", "area_sqrt")
        }
        values = cscm_weights(maps, present, present, rois.flatten(0, 1), **settings)[0]
        return CSCMOutput(maps, rois, values.view(*rois.shape[:2], -1))

    def diagnostics(self, output: CSCMOutput, regions: Regions, tags: Tags) -> dict[str, Tensor]:
        """Compute diagnostics of the maps and their threshold, each a fraction from 0 to 1."""

        def share(flags: Tensor, among: Tensor) -> Tensor:
            return (flags * among).sum() / among.sum().clamp_min(1)

        corners = (output.rois[..., 1:] + 0.5).floor()
        foreground = (output.maps >= self.weighting.fg_threshold).float().mean((2, 3))
        return {
            "cscm_foreground": share(foreground, tags.present),
            "cscm_invalid": share((corners[..., :2] >= corners[..., 2:]).any(2), regions.valid),
            "cscm_all_ones": share((output.values == 1).all(1), tags.present),
        }

    def _rois(self, regions: Regions) -> Tensor:
        """Convert the boxes to RoIs in the maps' pixels. Padding gets no area, so it never sets the scale."""
        corners = regions.boxes * (regions.valid[..., None] * self.map_size)
        corners[..., 2:] -= 1
        index = torch.arange(len(corners), device=corners.device)[:, None, None]
        return torch.cat([index.expand_as(corners[..., :1]), corners], 2)
