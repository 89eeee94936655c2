from unittest import mock

import pytest
import torch

from fulgurite.kernels import margin_softmax, tiling
from fulgurite.ops.resnet import conv


@pytest.mark.parametrize("major", [8, 9, 10, 12])
def test_only_hopper_takes_the_kernels_that_are_sized_for_it(monkeypatch, request, major):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    tiling.is_hopper.cache_clear()
    request.addfinalizer(tiling.is_hopper.cache_clear)
    on_gpu = {"is_cuda": True, "get_device": lambda: 0}
    centers = mock.Mock(shape=(7, 512), dtype=torch.float32, **on_gpu)
    features = mock.MagicMock(itemsize=2, **on_gpu)
    features.__len__.return_value = 256
    assert margin_softmax.product_sgd.fits(centers, 512) == (major == 9)
    assert conv.fastest_exact(features) is (conv.FusedConv if major == 9 else conv.Conv)
