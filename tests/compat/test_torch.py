import io
import sys
from collections import namedtuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fulgurite._compat import torch as compat
from fulgurite._compat.torch import configure_dynamo, foreach_clone, has_hooks, tree_flatten, tree_unflatten


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind, is_global):
    layers = [nn.ReLU(), nn.ReLU()]
    owner, prefix = (nn.modules.module, "register_module") if is_global else (layers[1], "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert has_hooks(layers)
    assert not has_hooks(layers)


def test_own_tensors_are_those_of_the_public_iterators():
    layers = [nn.BatchNorm1d(2), nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 2, bias=False)]
    expected = [x for m in layers for x in (*m.parameters(recurse=False), *m.buffers(recurse=False))]
    assert list(map(id, compat.own_tensors(layers))) == list(map(id, expected))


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


def test_assert_async_raises_its_message():
    compat.assert_async(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="the reason"):
        compat.assert_async(torch.tensor(False), "the reason")


def test_the_version_counts_changes_in_place_but_not_through_data():
    tensor = torch.zeros(2)
    before = compat.tensor_version(tensor)
    tensor.data.add_(1)
    assert compat.tensor_version(tensor) == before
    tensor[:1].add_(1)
    torch.autograd.graph.increment_version(tensor)
    assert compat.tensor_version(tensor) == before + 2


def test_a_backward_pass_says_which_leaves_it_reaches():
    first, second, answers = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(())), []
    product = first * second
    node = product.grad_fn.next_functions[1][0]
    product.register_hook(lambda _: answers.append(compat.will_execute_node(node)))
    product.backward(retain_graph=True)
    product.backward(inputs=[first], retain_graph=True)
    assert answers == [True, False]
    with pytest.raises(RuntimeError):
        torch.autograd.grad(product, second)


def test_ddp_shows_its_model_and_leaves_out_the_ignored_parameters():
    model, seen = nn.Linear(2, 2), []
    setattr(model, compat.DDP_IGNORED, ["bias"])
    model.register_forward_hook(lambda *_: seen.extend(compat.running_ddp()))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model)(torch.ones(2))
    finally:
        dist.destroy_process_group()
    assert seen[0] is model and [id(parameter) for parameter in seen[1]] == [id(model.weight)]
    assert compat.running_ddp() == (None, ())


def test_metadata_is_saved_with_a_state_dict_and_does_not_hinder_loading():
    layer, file = nn.Linear(2, 2), io.BytesIO()
    compat.state_dict_metadata(state := layer.state_dict())["ours"] = {"format": 1}
    torch.save(state, file)
    layer.load_state_dict(loaded := torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert compat.state_dict_metadata(loaded)["ours"] == {"format": 1}


def test_a_parent_reaches_the_hooks_of_its_child():
    child = compat.ModuleWithHooks()
    child.weight, parent = nn.Parameter(torch.ones(2)), nn.Sequential(child)
    for name in ("_convert", "_save", "_load"):
        setattr(child, name, mock.Mock(wraps=getattr(child, name)))
    assert parent.double().state_dict()["0.weight"].dtype == torch.float64
    with pytest.raises(RuntimeError, match="size mismatch"):
        parent.load_state_dict({"0.weight": torch.ones(3)})
    assert child._convert.call_count == child._save.call_count == 1
    _, prefix, *_, errors = child._load.call_args.args
    assert prefix == "0." and "size mismatch" in errors[0]


class Overflowing(compat.UnscaleAwareGrad):
    def on_unscale(self, found_inf, inverse_scale):
        self.inverse_scale = inverse_scale.item()
        found_inf.fill_(1)


def with_overflowing_grad():
    parameter = nn.Parameter(torch.zeros(1))
    parameter.grad = torch.ones(1).as_subclass(Overflowing)
    return parameter


def test_a_scaler_tells_the_scale_and_accepts_an_overflow():
    parameter, scaler = with_overflowing_grad(), torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(torch.ones(()))
    scaler.step(torch.optim.SGD([parameter], lr=1))
    assert parameter.grad.inverse_scale == 0.25 and parameter.item() == 0


def test_clipping_keeps_its_foreach_kernels_for_an_allowed_subclass():
    compat.allow_foreach(Overflowing)
    with mock.patch("torch._foreach_norm", wraps=torch._foreach_norm) as foreach_norm:
        nn.utils.clip_grad_norm_([with_overflowing_grad()], 1)
    assert foreach_norm.call_count == 1


class Drops:
    count = 0

    def note(self):
        self.count += 1


@pytest.mark.parametrize(
    "drop",
    [nn.Module.zero_grad, lambda x: setattr(x.weight, "grad", None), lambda x: delattr(x.weight, "grad")],
)
def test_dropping_a_gradient_that_is_none_is_seen(drop):
    layer, drops = nn.Linear(2, 2), Drops()
    compat.watch_grad(layer.weight, drops.note)
    assert layer.weight.grad is None and drops.count == 0
    drop(layer)
    assert drops.count == 1
    compat.unwatch_grad(layer.weight)
    drop(layer)
    assert drops.count == 1 and type(layer.weight) is nn.Parameter


@pytest.mark.parametrize("platform", [sys.platform, "another"])
def test_parts_are_joined_in_shared_memory(platform, monkeypatch):
    monkeypatch.setattr(compat, "sys", mock.Mock(platform=platform))
    wanted = torch.randint(256, (2**19,), dtype=torch.uint8)
    joined = compat.join_in_shared_memory([part.numpy() for part in wanted.tensor_split([5, 9, 2**19 - 3])])
    assert joined.is_shared() and torch.equal(joined, wanted)
