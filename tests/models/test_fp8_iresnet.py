"""Whole networks through our convolutions, in 16 and in 8 bits."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fulgurite.callbacks.graph_replay import replay_in_training
from fulgurite.models import IResNet, iresnet
from fulgurite.ops.resnet import conv

from ..support import hopper_or_interpreter, needs_fp8, relative_error
from .test_fused_iresnet import DEVICE, one_step

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


def network(size, precision="fp8"):
    net = IResNet(18, embedding_size=5, image_size=size, precision=precision)
    return net.to(DEVICE, memory_format=torch.channels_last)


def in_float64(net):
    exact = copy.deepcopy(net).double()
    exact.precision = None
    return exact


def autocast_step(net, images, dtype=HALF):
    with torch.autocast(DEVICE, dtype):
        return one_step(net, images)


@pytest.mark.slow
@hopper_or_interpreter
@pytest.mark.parametrize(("kind", "tolerance"), [(conv.FusedConv, 0.04), (conv.Fp8Conv, 0.3)])
def test_every_parameter_around_two_convolutions_gets_its_gradient(kind, tolerance):
    block, following = (iresnet.ResidualBlock(64, 64, stride).to(DEVICE) for stride in (2, 1))
    both = torch.nn.ModuleList([block, following])
    exact = copy.deepcopy(both).double()
    hidden, skip = (torch.randn(6, 64, *size, device=DEVICE).half() for size in [(5, 4), (3, 2)])
    upstream = torch.randn(6, 64, 3, 2, device=DEVICE)

    first, second = kind(block.conv2), kind(following.conv1)
    x = iresnet.normalize_and_activate(hidden, block.bn2, block.prelu, after=first)
    x, _ = iresnet.join_and_normalize(x, block.bn3, following.bn1, skip=skip, before=first, after=second)
    found = iresnet.normalize_and_activate(x, following.bn2, following.prelu, before=second)
    block, following = exact
    x = block.bn3(block.conv2(block.prelu(block.bn2(hidden.double())))) + skip
    wanted = following.prelu(following.bn2(following.conv1(following.bn1(x))))
    for output in (found, wanted):
        (output * upstream).sum().backward()

    assert relative_error(found, wanted) < tolerance
    for (name, ours), theirs in zip(both.named_parameters(), exact.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None and theirs.grad.norm() > 1e-6:  # not a shift that the next norm undoes
            assert relative_error(ours.grad, theirs.grad) < tolerance, name
    for ours, theirs in zip(both.buffers(), exact.buffers(), strict=True):
        assert relative_error(ours, theirs) < tolerance


@hopper_or_interpreter
def test_a_float16_overflow_is_not_hidden_from_the_loss_scaler():
    """Rounding to 8 bits saturates, and would turn an infinite gradient into a large one."""
    block = iresnet.ResidualBlock(64, 64, 1).to(DEVICE)
    block.bn2.weight.data.fill_(0.01)  # so that the gradient for its output is the first to overflow
    hidden, upstream = torch.randn(2, 8, 64, 2, 2, device=DEVICE)

    def gradient(loss_scale):
        first, second = conv.Fp8Conv(block.conv1), conv.Fp8Conv(block.conv2)
        x = iresnet.normalize_and_activate(hidden.half(), block.bn1, block.prelu, after=first)
        x = iresnet.normalize_and_activate(x, block.bn2, block.prelu, before=first, after=second)
        x = iresnet.normalize_and_activate(x, block.bn3, block.prelu, before=second)
        return torch.autograd.grad((x * upstream).sum() * loss_scale, block.conv1.weight)[0] / loss_scale

    with np.errstate(all="ignore"):
        assert relative_error(gradient(16), gradient(1)) < 0.05 and not gradient(1024).isfinite().all()


@needs_fp8
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits_our_convolutions_are_as_near_to_float64_as_torchs(dtype):
    net, images = network((37, 28), None), torch.randn(256, 3, 37, 28, device=DEVICE)
    assert conv.fastest_exact(images.to(dtype)) is conv.FusedConv
    plain, wanted = copy.deepcopy(net), one_step(in_float64(net), images.double())
    plain.fused = False
    steps = (autocast_step(each, images, dtype) for each in (net, plain))
    for ours, torchs, exact in zip(*steps, wanted, strict=True):
        assert relative_error(ours, exact) < 1.2 * relative_error(torchs, exact)


@needs_fp8
@pytest.mark.parametrize(("count", "dtype"), [(37, torch.bfloat16), (256, torch.float16)], ids=str)
def test_a_step_in_fp8_is_near_that_in_float64(count, dtype):
    net, images = network((37, 28)), torch.randn(count, 3, 37, 28, device=DEVICE)
    wanted = one_step(in_float64(net), images.double())
    embeddings, gradients, statistics = map(relative_error, autocast_step(net, images, dtype), wanted)
    assert 0.02 < embeddings < 0.25 and gradients < 0.5 and statistics < 0.02


@needs_fp8
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_replay_gives_the_eager_steps_bits(precision, monkeypatch):
    """The scales are found anew in each replay."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    net = network((37, 28), precision)
    replayed = copy.deepcopy(net)
    replay_in_training(replayed, net.fc.weight.device, "")
    for size in (1.0, 1e-3, 30.0):
        images = size * torch.randn(256, 3, 37, 28, device=DEVICE)
        torch.testing.assert_close(
            autocast_step(replayed, images), autocast_step(net, images), rtol=0, atol=0
        )


@needs_fp8
def test_frozen_weights_a_second_backward_pass_and_an_overflow():
    net, images = network((16, 16)), torch.randn(8, 3, 16, 16, device=DEVICE)
    net.layer2.requires_grad_(False)
    with torch.autocast(DEVICE, torch.float16):
        loss = net(images).float().sin().sum()
    weights = [net.layer1[1].conv2.weight, net.layer3[0].conv1.weight]
    once, again = (torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(once, again, rtol=0, atol=0)
    (1e9 * loss).backward()
    assert not weights[0].grad.isfinite().all() and net.layer2[0].conv1.weight.grad is None


@needs_fp8
def test_fp8_learns_as_16_bits_do():
    labels = torch.arange(128, device=DEVICE) % 5
    patterns, nets = torch.randn(5, 3, 16, 16, device=DEVICE), [network((16, 16))]
    nets.append(copy.deepcopy(nets[0]))
    nets[1].precision = None
    *batches, unseen = 0.2 * patterns[labels] + torch.randn(61, 128, 3, 16, 16, device=DEVICE)
    losses = []
    for net in nets:
        optimizer = torch.optim.SGD(net.parameters(), 0.02, 0.9)
        for images in batches:
            with torch.autocast(DEVICE, HALF):
                F.cross_entropy(net(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(F.cross_entropy(net.eval()(unseen), labels).item())
    assert losses[1] < 0.8 and losses[0] < losses[1] + 0.1


def test_weights_and_evaluation_do_not_change():
    net, usual, images = (
        iresnet.iresnet18(5, precision="fp8"),
        iresnet.iresnet18(5),
        torch.randn(1, 3, 112, 112),
    )
    usual.load_state_dict(net.state_dict())
    assert torch.equal(net.eval()(images), usual.eval()(images))


def test_training_without_the_kernels_is_refused():
    with pytest.raises(RuntimeError, match="do not run on cpu here"):
        network((4, 4)).cpu()(torch.randn(2, 3, 4, 4))


@hopper_or_interpreter
def test_float32_is_refused_and_the_plain_path_warns(monkeypatch):
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    net, images = network((4, 4)), torch.randn(2, 3, 4, 4, device=DEVICE)
    with pytest.raises(RuntimeError, match="as under autocast, and not in"):
        net(images)
    net.layer1[0].bn1.eval()
    with torch.autocast(DEVICE, torch.bfloat16), pytest.warns(UserWarning, match="without precision"):
        net(images)


@pytest.mark.parametrize(
    ("name", "major", "kib"), [("A100", 8, 163), ("RTX 4090", 8, 99), ("RTX 5090", 12, 99)]
)
def test_other_gpus_are_refused_by_name(monkeypatch, name, major, kib):
    gpu = SimpleNamespace(major=major, shared_memory_per_multiprocessor=1024 * kib)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(conv, "_has_fp8", conv._has_fp8.__wrapped__)
    assert conv.why_not_fp8(torch.device("cuda", 0), torch.bfloat16).endswith(f"not this {name}")
