"""The built-in set: the 1,797 handwritten digits that come with scikit-learn.

They are the test part of E. Alpaydin's Optical Recognition of Handwritten Digits, from the UCI repository.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.splits.draw import choose_images

CLASS_NAMES = [str(digit) for digit in range(10)]
_FULL_INK = 16


def load_digits(size: tuple[int, int]) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """The digits, white on black, enlarged from 8×8 to ``size`` = (H, W).

    Returns:
        Pixels, uint8 ``[N, H, W, 3]``; labels ``[N]``; and a mask ``[N]`` of the held-out fifth, which
        is the same in every run.
    """
    from sklearn import datasets  # over a second, which a run on the user's images need not pay

    digits = datasets.load_digits()
    ink = torch.from_numpy(digits.images).float()[:, None] / _FULL_INK
    grey = F.interpolate(ink, size, mode="bilinear").mul_(255).round_().byte()
    labels = digits.target.astype(np.int64)
    return grey.permute(0, 2, 3, 1).repeat(1, 1, 1, 3), labels, choose_images(labels, 0.2, seed=0)
