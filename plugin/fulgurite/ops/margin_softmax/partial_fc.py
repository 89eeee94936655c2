"""Partial FC's choice of classes: a batch's own, and a random share of the others."""

import torch
from torch import Tensor

from .chunk_loop import CenterRows


def sample_classes(rows: CenterRows, labels: Tensor, rate: float) -> CenterRows:
    """Keep ``rate`` of the classes, those of ``labels`` among them, or just those if they are more."""
    classes, device = rows.size // rows.sub_centers, labels.device
    draws = torch.rand(classes + 1, dtype=torch.float32, device=device)
    draws = draws.index_fill_(0, labels.where((labels >= 0) & (labels < classes), classes), 2)[:-1]
    count = max(int(rate * classes), 1)
    if count < len(labels):  # only then can they be more, and only then does this wait for the GPU
        count = max(count, int((draws > 1).sum()))
    kept = draws.topk(count, sorted=False).indices.sort().values
    index = kept[:, None] * rows.sub_centers + torch.arange(rows.sub_centers, device=device)
    return rows._replace(index=index.flatten())
