"""A callback base for both of Lightning's packages.

``lightning.pytorch`` and ``pytorch_lightning`` hold the same code under two names, and each Trainer
recognises only its own package's ``Callback``.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import lightning.pytorch
from lightning_utilities.core import rank_zero

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    Callback = lightning.pytorch.Callback
else:
    _logger = rank_zero.log
    import pytorch_lightning

    rank_zero.log = _logger  # that import reroutes Lightning's messages, past the user's logging settings

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that either package's Trainer takes for its own."""
