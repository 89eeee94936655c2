"""Open a checkpoint that holds more than tensors, without importing or calling anything that it names."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch


class _StandIn:
    """Takes the place of every class and function that torch's restricted unpickler does not allow."""

    def __new__(cls, *arguments: object) -> Any:
        """What is made empty may be a mapping, and the unpickler fills only the standard ones."""
        is_empty = all(isinstance(argument, type) for argument in arguments)  # as defaultdict(list) is
        return OrderedDict() if is_empty else super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


def load_with_stand_ins(path: Path) -> Any:
    """The file's tensors and plain values. Lightning's callbacks, NumPy's numbers and the like are blanks."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_StandIn, name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
