"""Seeding the default generators quickly."""

import pytest
import torch

from fulgurite.seeding import seed_default_generators

from .support import needs_gpu


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_draws_are_those_after_manual_seed(device):
    torch.manual_seed(2**62 + 5)
    expected = torch.rand(3), torch.rand(3, device=device)
    seed_default_generators(torch.device(device), 2**62 + 5)
    torch.testing.assert_close((torch.rand(3), torch.rand(3, device=device)), expected, rtol=0, atol=0)
