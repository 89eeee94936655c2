"""Stochastic rounding on the plain path. ``kernels/margin_softmax/sgd.py`` has the same rule."""

import torch
from torch import Tensor


def round_stochastically(values: Tensor, salt: Tensor) -> Tensor:
    """Round to one of the two nearest bfloat16 numbers, so that on average nothing is lost.

    The random bits are a hash of each value and its ``salt``, so there is no generator to save or capture.
    """
    bits = values.float().view(torch.int32)
    noise = (salt.float().view(torch.int32) * 0x2C1B3C6D).add_(bits)
    noise.bitwise_xor_((noise >> 15).bitwise_and_(0x1FFFF)).mul_(0x297A2D39)
    noise.bitwise_right_shift_(16).bitwise_and_(0xFFFF).masked_fill_(values.isnan(), 0)
    return noise.add_(bits).bitwise_right_shift_(16).short().view(torch.bfloat16)
