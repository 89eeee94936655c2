import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must precede the first import of Triton
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "triton"])
def device(request, monkeypatch):
    """Run the test on each path, and give the device for its tensors."""
    monkeypatch.setenv("FULGURITE_BACKEND", request.param)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
