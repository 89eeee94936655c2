import gc
import os
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis import settings

gc.set_threshold(50_000)  # at the default of 700, collections are a third of the time of imports and tracing
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must precede the first import of Triton
# No test gets a published model, neither from the network nor from this machine's cache.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path(__file__).parent / "no-models")}
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
import_module("tests.interpreter")
processes = import_module("tests.processes")  # its children inherit the variables above

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # what is imported by now lives to the end, so no collection need visit it


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def quick_spawn(monkeypatch):
    """Lightning's ``ddp_spawn`` takes its processes from the fork server."""
    monkeypatch.setattr(torch.multiprocessing, "start_processes", processes.start_processes)


@pytest.fixture(params=["torch", "triton"])
def device(request, monkeypatch):
    """Run the test on each path, and give the device for its tensors."""
    monkeypatch.setenv("FULGURITE_BACKEND", request.param)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
