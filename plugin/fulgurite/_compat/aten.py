"""torch's operators without their Python wrappers, where those take as long as our checks."""

from collections.abc import Callable

import torch
from torch import Tensor

REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}
# Of the input, the target, a reduction's code and a beta or delta above 0
smooth_l1_loss: Callable[..., Tensor] = torch._C._nn.smooth_l1_loss
huber_loss: Callable[..., Tensor] = torch._C._nn.huber_loss
