import pytest
import torch

from fulgurite.data.images import ahead, gpu, nvjpeg, screening

from ...support import needs_gpu
from . import stand_in


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    screening._named.clear()
    gpu._warn_once.cache_clear()


@pytest.fixture
def _new_pools(monkeypatch):
    monkeypatch.setattr(ahead, "_pools", {})
    yield
    for pool in ahead._pools.values():
        pool._executor.shutdown()


@pytest.fixture
def library(monkeypatch, _new_pools):
    """The stand-in for nvJPEG."""
    return stand_in.install(monkeypatch)


@pytest.fixture(params=["stand-in", *(pytest.param(name, marks=needs_gpu) for name in ("default", "hybrid"))])
def decoder(request, monkeypatch, _new_pools):
    """Run the test with each decoder, and give its device."""
    if request.param == "stand-in":
        stand_in.install(monkeypatch)
        return torch.device("cpu")
    if request.param == "hybrid":
        monkeypatch.setattr(gpu, "backends", lambda _: (nvjpeg.GPU_HYBRID,))
    assert nvjpeg.is_available()
    return torch.device("cuda", torch.cuda.current_device())
