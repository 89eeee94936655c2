"""A callback base for both of Lightning's packages.

``lightning.pytorch`` and ``pytorch_lightning`` hold the same code under two names, and each Trainer
recognises only its own package's ``Callback``.
"""

import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

import lightning.pytorch
import torch
from lightning_utilities.core import rank_zero

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    Callback = lightning.pytorch.Callback
else:
    # The second import would reroute Lightning's messages, past the user's settings, and wrap torch.compile.
    _before = rank_zero.log, rank_zero.rank_zero_deprecation_category, torch.compile
    with warnings.catch_warnings():
        import pytorch_lightning
    rank_zero.log, rank_zero.rank_zero_deprecation_category, torch.compile = _before

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that either package's Trainer takes for its own."""
