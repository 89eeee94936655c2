from pathlib import Path

import numpy as np
import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
_IS_OTHER_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9
hopper_or_interpreter = pytest.mark.skipif(_IS_OTHER_GPU, reason="needs a Hopper GPU, or none")
needs_fp8 = pytest.mark.skipif(_IS_OTHER_GPU or not torch.cuda.is_available(), reason="needs a Hopper GPU")
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def golden_cases(name):
    """Parametrize ``case`` with each set of inputs and outputs of an original kernel."""
    cases = {}
    with np.load(Path(__file__).parent / "golden" / f"{name}.npz") as arrays:
        for key, array in arrays.items():
            case, field = key.split("/")
            cases.setdefault(case, {})[field] = torch.from_numpy(array) if array.ndim else array.item()
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def on(device, case):
    return {name: x.to(device, copy=True) if torch.is_tensor(x) else x for name, x in case.items()}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-300)).item()


def scattered(tensor):
    """The same values with reversed axes in memory, gaps between them and an offset."""
    order = list(reversed(range(tensor.dim())))
    room = tensor.new_empty([2 * tensor.shape[axis] + 1 for axis in order]).permute(order)
    return room[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)
