import pytest
import torch
import torch.nn.functional as F

from fulgurite._compat import aten

WIDTHS = {"smooth_l1_loss": "beta", "huber_loss": "delta"}


@pytest.mark.parametrize("name", WIDTHS)
@pytest.mark.parametrize(("reduction", "code"), aten.REDUCTION_CODES.items())
def test_a_loss_is_the_public_functions_operator(name, reduction, code):
    input, target = torch.randn(2, 3, 5)
    expected = getattr(F, name)(input, target, reduction=reduction, **{WIDTHS[name]: 0.5})
    assert torch.equal(getattr(aten, name)(input, target, code, 0.5), expected)
