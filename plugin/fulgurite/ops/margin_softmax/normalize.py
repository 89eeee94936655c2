"""L2 normalisation on the plain path. ``kernels/margin_softmax/normalize.py`` has the same rule."""

import torch
from torch import Tensor


def row_norms(rows: Tensor) -> Tensor:
    """What ``F.normalize`` divides by, ``[N, 1]``, except that a row of zeros has 1.

    With 1e-12 there, its gradient would be infinite in float16, and would wreck the weights in float32.
    """
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return norms.clamp_min(1e-12).masked_fill(norms == 0, 1)


def normalize(rows: Tensor) -> Tensor:
    return rows / row_norms(rows)
