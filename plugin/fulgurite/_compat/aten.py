"""torch's operators without their Python wrappers, where those take as long as our checks."""

import torch

REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}
smooth_l1_loss = torch._C._nn.smooth_l1_loss  # (input, target, reduction code, beta), for a beta above 0
