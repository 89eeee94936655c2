"""Small random batches for the detector's parts."""

import torch

from fulgurite.recipes.wsddn.model.detector import Detector
from fulgurite.recipes.wsddn.model.regions import Regions, Tags
from fulgurite.recipes.wsddn.model.trunk import TinyTrunk

CLASSES, CHANNELS = 5, 6


def random_boxes(*shape):
    low = torch.rand(*shape, 2) * 0.7
    return torch.cat([low, low + 0.05 + torch.rand(*shape, 2) * (0.95 - low)], -1)


def regions_of(boxes):
    """From a list of each image's ``[R, 4]``."""
    counts = list(map(len, boxes))
    padded = torch.tensor([0.0, 0, 1, 1], device=boxes[0].device).repeat(len(boxes), max(counts), 1)
    for row, own in zip(padded, boxes, strict=True):
        row[: len(own)] = own
    valid = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    return Regions(padded, valid.to(padded.device), counts)


def tags_of(lists, device="cpu"):
    labels = torch.tensor([[float(label in own) for label in range(CLASSES)] for own in lists])
    return Tags(*(part.to(device) for part in Tags.of(labels)))


def detector(source="learned", pooling="align", **refinement):
    cscm = {"source": source, "map_size": 23, "bottom_share": 0.3, "smoothing": 0.1, "fg_threshold": 0.6}
    config = {
        "model": {"pooling": pooling, "pool_size": 3, "hidden": 11, "dropout": 0.0, "background": True},
        "solver": {"tag_loss": "sum", "refinement_lr_factor": 1.0},
        "cscm": cscm,
        "refinement": {"heads": 2, "regression": 1.0, "balanced": True, "guided": True} | refinement,
    }
    built = Detector(config, TinyTrunk(channels=CHANNELS), CLASSES)
    for name, weight in built.named_parameters():
        if "output" in name or "learned" in name:
            torch.nn.init.normal_(weight, std=0.5)
    return built
