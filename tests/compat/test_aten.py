import pytest
import torch
import torch.nn.functional as F

from fulgurite._compat import aten


@pytest.mark.parametrize(("reduction", "code"), aten.REDUCTION_CODES.items())
def test_smooth_l1_is_the_public_functions_operator(reduction, code):
    input, target = torch.randn(2, 3, 5)
    expected = F.smooth_l1_loss(input, target, reduction=reduction, beta=0.5)
    assert torch.equal(aten.smooth_l1_loss(input, target, code, 0.5), expected)
