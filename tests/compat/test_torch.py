from collections import namedtuple

import pytest
import torch
from torch import nn

from fulgurite._compat.torch import configure_dynamo, foreach_clone, has_hooks, tree_flatten, tree_unflatten


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind, is_global):
    layers = [nn.ReLU(), nn.ReLU()]
    owner, prefix = (nn.modules.module, "register_module") if is_global else (layers[1], "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert has_hooks(layers)
    assert not has_hooks(layers)


def test_foreach_clone_copies_values_and_layout():
    tensors = [torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), torch.randn(3).half()]
    for copy, tensor in zip(foreach_clone(tensors), tensors, strict=True):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0, check_stride=True)
        assert copy.data_ptr() != tensor.data_ptr()


def test_nested_values_flatten_and_come_back():
    pair = namedtuple("Pair", "a b")
    leaves, structure = tree_flatten({"x": [1, None], "y": pair(2, "z")})
    assert leaves == [1, None, 2, "z"] and structure != tree_flatten(leaves)[1]
    assert tree_unflatten(leaves, structure)["y"].b == "z"


def test_dynamo_has_the_settings():
    with torch._dynamo.config.patch(recompile_limit=8, optimize_ddp=True):
        configure_dynamo(min_recompile_limit=32, split_for_ddp=False)
        assert (torch._dynamo.config.recompile_limit, torch._dynamo.config.optimize_ddp) == (32, False)
