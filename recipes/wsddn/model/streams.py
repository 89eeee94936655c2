"""WSDDN's network after the backbone: pooled boxes, two hidden layers, and the heads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import roi_align, roi_pool

from .regions import Regions
from .trunk import Trunk

_MASKED_LOGIT = -1e4  # a logit whose softmax is 0, yet which leaves no NaN where all have it


class Outputs(NamedTuple):
    """The heads' outputs for B images' R boxes, in float32.

    Attributes:
        scores: Each box's share of each class's probability, ``[B, R, C]``; 0 for padding.
        logits: The H refinement heads', with the background last, ``[B, H, R, C + 1]``.
        deltas: Their regression of each box, ``[B, H, R, 4]``.
    """

    scores: Tensor
    logits: Tensor
    deltas: Tensor


class SplitLinear(nn.Module):
    """The last layer in two parts, so that the refinement heads can learn at a rate of their own."""

    def __init__(self, inputs: int, streams: int, refinement: int) -> None:
        super().__init__()
        self.streams, self.refinement = _output_layer(inputs, streams), _output_layer(inputs, refinement)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([self.streams(hidden), self.refinement(hidden)], 1)


def _output_layer(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.zeros_(layer.bias)
    return layer


class TwoStreams(nn.Module):
    """WSDDN's classification and detection streams: a softmax over classes times one over boxes.

    Args:
        settings: The ``model`` section.
        trunk: Gives the features' width and the hidden layers. It is not kept.
        split_output: Give the refinement ``heads`` parameters of their own.
    """

    def __init__(
        self, settings: Mapping[str, Any], trunk: Trunk, num_classes: int, heads: int, split_output: bool
    ) -> None:
        super().__init__()
        if num_classes == 1 and not settings["background"]:
            raise ValueError("a single class needs background=true, or its softmax is always 1.")
        self.num_classes, self.heads = num_classes, heads
        self.pooling, self.pool_size = settings["pooling"], settings["pool_size"]
        first, second = trunk.hidden_layers(trunk.channels * self.pool_size**2, settings["hidden"])
        self.hidden = nn.Sequential()
        for layer in (first, second):
            self.hidden.extend([layer, nn.ReLU(inplace=True), nn.Dropout(settings["dropout"])])
        # All heads are one layer: a single product, and no weight that DDP finds unused before its time.
        self._widths = [num_classes + settings["background"], num_classes, heads * (num_classes + 1 + 4)]
        self.output: nn.Module = (
            SplitLinear(second.out_features, sum(self._widths[:2]), self._widths[2])
            if split_output and heads
            else _output_layer(second.out_features, sum(self._widths))
        )

    def forward(self, features: Sequence[Tensor], regions: Regions) -> Outputs:
        """Score the boxes. ``features`` has a ``[channels, h, w]`` for each image, of any sizes."""
        rows = self.output(self.hidden(self._pool(features, regions))).float()
        return self.split_outputs(pad_sequence(list(rows.split(regions.counts)), True), regions.valid)

    def split_outputs(self, rows: Tensor, valid: Tensor) -> Outputs:
        """Split the last layer's ``[B, R, width]`` among the heads. ``valid`` is ``[B, R]``."""
        class_logits, box_logits, refined = rows.split(self._widths, 2)
        valid = valid[..., None]
        detection = box_logits.where(valid, _MASKED_LOGIT).softmax(1) * valid
        refined = refined.unflatten(2, (self.heads, self.num_classes + 1 + 4)).transpose(1, 2)
        return Outputs(
            class_logits.softmax(2)[..., : self.num_classes] * detection, refined[..., :-4], refined[..., -4:]
        )

    def _pool(self, features: Sequence[Tensor], regions: Regions) -> Tensor:
        """RoI-pool image by image, giving a row for each box that is not padding."""
        device = regions.boxes.device
        cells = torch.tensor([(x.shape[2], x.shape[1]) * 2 for x in features]).to(device, non_blocking=True)
        rois = F.pad(regions.boxes * cells[:, None], (1, 0))
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        pooled = []
        with torch.autocast(device.type, enabled=False):
            for x, boxes, count in zip(features, rois, regions.counts, strict=True):
                inputs = x[None].to(torch.float32, memory_format=torch.contiguous_format), boxes[:count]
                pooled.append(self.roi_features(*inputs).to(dtype))
            return torch.cat(pooled) if len(pooled) > 1 else pooled[0]

    def roi_features(self, features: Tensor, rois: Tensor) -> Tensor:
        """RoI-align or RoI-pool ``rois`` ``[R, 5]``: an image's index, and continuous corners in cells."""
        if self.pooling == "align":  # samples each bin's centre, so it tells apart boxes within a cell
            return roi_align(features, rois, self.pool_size, sampling_ratio=1, aligned=True).flatten(1)
        inclusive = torch.cat([rois[:, :3], rois[:, 3:] - 1], 1)
        return roi_pool(features, inclusive, self.pool_size).flatten(1)
