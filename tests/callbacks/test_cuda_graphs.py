import copy
import pickle
from types import SimpleNamespace

import lightning.pytorch
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from fulgurite import CUDAGraphs
from fulgurite.callbacks import graph_capture
from fulgurite.callbacks.graph_replay import replay_in_training
from fulgurite.models import IResNet

from ..support import needs_gpu
from . import fake_graphs
from .recorder import make_trainer

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Of captures and replays. Without a GPU, the graphs are imitated."""
    if DEVICE.type == "cpu":
        fake_graphs.install(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr("fulgurite.callbacks.graph_replay._MAX_MEMORY_SHARE", 1)
    seen, replay = SimpleNamespace(captures=0, replays=0), graph_capture.Capture.replay

    def counted(capture, leaves):
        seen.captures += capture.__dict__.setdefault("first_replay", seen.replays) == seen.replays
        seen.replays += 1
        return replay(capture, leaves)

    monkeypatch.setattr(graph_capture.Capture, "replay", counted)
    return seen


class Encoder(nn.Module):
    """Several inputs and outputs, buffers, dropout, and a parameter that is never used."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x, mask=None, *, scale=2.0):
        hidden = self.layers(x) * scale
        hidden = hidden if mask is None else hidden * mask
        return hidden, {"squares": hidden.square(), "best": hidden.argmax(1), "nothing": None}


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.function(self, super().forward(x))


def graphed(module):
    replay_in_training(module.to(DEVICE), DEVICE, "Cure.")
    return module


def twins(module):
    return module.to(DEVICE), graphed(copy.deepcopy(module))


def batch(size=6):
    return torch.randn(size, 4, device=DEVICE)


def grads(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_same(step, eager, replayed):
    """``step`` gives the same results, gradients and buffers with both."""
    results = []
    for module in (eager, replayed):
        torch.manual_seed(1)
        results.append((step(module), grads(module), module.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize("autocast", [False, True])
def test_nested_arguments_and_results_accumulate_as_in_eager_mode(counts, autocast):
    def step(module):
        x = batch().requires_grad_()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            hidden, rest = module(x, batch()[:, :1] > 0, scale=3.0)
        (hidden[0].sum() + rest["squares"][1].sum()).backward()
        assert not rest["best"].requires_grad
        return hidden, rest, x.grad

    assert_same(lambda module: [step(module) for _ in range(3)], *twins(Encoder()))
    assert (counts.captures, counts.replays) == (1, 3)


def test_other_calls_run_eagerly_until_they_last(counts):
    def steps(module):
        for size, scale in [(6, 2.0), (5, 2.0), (6, 2.0), (6, 1.0), (6, 2.0), *[(3, 2.0)] * 4]:
            module(batch(size), scale=scale)[0][0].sum().backward()
        with torch.no_grad():
            return module(batch(3)), module.eval()(batch(3))

    assert_same(steps, *twins(Encoder()))
    assert (counts.captures, counts.replays) == (2, 3 + 2)


def test_two_calls_before_one_backward(counts):
    def steps(module):
        for _ in range(2):
            module(batch())  # whose result is dropped
            (module(batch())[0] * module(batch())[0]).sum().backward()

    assert_same(steps, *twins(Encoder()))
    assert (counts.captures, counts.replays) == (1, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.requires_grad_(False),
        lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.detach())),
        lambda layer: layer.eval(),
    ],
)
def test_a_change_in_mid_run_is_followed(counts, change):
    def steps(module):
        for step in range(5):
            module(batch())[0][0].sum().backward()
            if step == 0:
                change(module.layers[1])

    assert_same(steps, *twins(Encoder()))
    assert (counts.captures, counts.replays) == (2, 1 + 2)


def test_a_module_that_does_not_learn(counts):
    assert_same(lambda module: [module(batch()) for _ in range(2)], *twins(Encoder().requires_grad_(False)))
    assert counts.replays == 2


def test_the_modules_own_hooks_run_once_and_inner_ones_are_not_skipped(counts):
    def steps(module):
        seen = []
        module.register_forward_pre_hook(lambda _, args: (2 * args[0],))
        module(batch())[0][0].sum().backward()
        module.layers[0].register_forward_hook(lambda *call: seen.append(call[-1]))
        module(batch())[0][0].sum().backward()
        return seen

    with pytest.warns(UserWarning, match="have hooks"):
        assert_same(steps, *twins(Encoder()))
    assert counts.replays == 1


def test_a_copy_has_its_own_weights_and_no_graphs(counts):
    module = graphed(nn.Linear(4, 2))
    module(batch()).sum().backward()
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        nn.init.zeros_(other.weight)
        assert_close(other(batch(1))[0], other.bias)
    assert counts.replays == 1


@pytest.mark.parametrize("options", [{"retain_graph": True}, {"create_graph": True}])
def test_a_second_backward_is_refused(options):
    module = graphed(nn.Linear(4, 2))
    loss = module(batch()).sum()
    with pytest.raises(RuntimeError, match="one backward pass"):
        torch.autograd.grad(loss, module.weight, **options)
        loss.backward()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x * x.sum().item(), r"no wait for the GPU, as in \.item"),
        (lambda _, x: SimpleNamespace(x=x), "returns a SimpleNamespace"),
        (lambda self, x: setattr(self, "total", self.total + 1) or x, "replaces its buffer total"),
        (lambda _, x: x * torch.ones_like(x, requires_grad=True), "no argument or parameter"),
        pytest.param(lambda _, x: x * torch.rand(()).item(), "random numbers on the CPU", marks=needs_gpu),
    ],
)
def test_what_cannot_be_captured_is_named_and_leaves_the_device_usable(function, message):
    with pytest.raises(RuntimeError, match=f"cannot replay Calling: .*{message}.* Cure"):
        graphed(Calling(function))(batch())
    assert_same(lambda module: module(batch())[0][0].sum().backward(), *twins(Encoder()))


@pytest.mark.parametrize(
    ("argument", "message"), [(object(), "given a object"), (torch.ones(1, device="meta"), "tensor on meta")]
)
def test_an_argument_that_cannot_be_copied_in_is_named(argument, message):
    with pytest.raises(RuntimeError, match=message):
        graphed(Encoder())(batch(), argument)


@needs_gpu
def test_an_rnn_is_refused_rather_than_left_with_stale_weights():
    with pytest.raises(RuntimeError, match="cannot replay LSTM"):
        graphed(nn.LSTM(4, 4))(batch())


def small_iresnet(**settings):
    net = IResNet(18, embedding_size=5, image_size=(19, 17), **settings)
    return net.to("cuda", memory_format=torch.channels_last)


@needs_gpu
def test_a_fused_iresnet_gives_the_same_bits_through_accumulation_freezing_and_another_shape(counts):
    eager, replayed = twins(small_iresnet(dropout=0.3))
    batches = [torch.randn(size, 3, 19, 17, device="cuda") for size in (6, 6, 6, 4, 6, 6, 6, 6, 6, 6)]
    for net in (eager, replayed):
        optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
        for step, images in enumerate(batches):
            torch.manual_seed(step)
            net.layer2.train(step < 6)
            with torch.autocast("cuda", torch.bfloat16):
                loss = net(images)[0].float().sum()
            loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert (counts.captures, counts.replays) == (2, 5 + 2)
    assert_close(replayed.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert_close(replayed.eval()(images), eager.eval()(images))


@needs_gpu
def test_a_full_device_gets_the_graphs_memory_back_for_evaluation(monkeypatch):
    monkeypatch.setattr("fulgurite.callbacks.graph_replay._MAX_MEMORY_SHARE", 0)
    net = graphed(small_iresnet())
    images, reserved = torch.randn(2048, 3, 19, 17, device="cuda"), []
    for _ in range(6):
        net.train()(images).sum().backward()
        reserved.append(torch.cuda.memory_reserved())
        with torch.no_grad():
            net.eval()(images[:2])
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < reserved[-1] - 2**29
    assert reserved[-1] <= reserved[2] + 2**24


class Model(lightning.pytorch.LightningModule):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"encoder": Encoder()})
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.parts["encoder"](x)[0])

    def training_step(self, batch):
        return self(batch[0]).float().square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, weight_decay=0.1)


def fit(*callbacks, **settings):
    """Two epochs of three whole batches and a short one, with validation."""
    torch.manual_seed(0)
    model, loader = Model(), DataLoader(TensorDataset(torch.randn(21, 4)), batch_size=6)
    make_trainer(*callbacks, max_epochs=2, accumulate_grad_batches=2, **settings).fit(model, loader, loader)
    assert not any("forward" in vars(module) for module in model.modules())
    return model.state_dict()


@needs_gpu
@pytest.mark.parametrize(
    ("names", "precision", "captures"),
    [("parts.encoder", "bf16-mixed", 1), (["parts.encoder", "head"], "16-mixed", 2), ("", "32-true", 1)],
)
def test_a_fit_on_a_gpu_ends_alike(counts, names, precision, captures):
    settings = {"accelerator": "cuda", "precision": precision}
    assert_close(fit(CUDAGraphs(names), **settings), fit(**settings))
    assert (counts.captures, counts.replays) == (captures, 6 * captures)


def test_on_the_cpu_it_does_nothing(counts):
    assert_close(fit(pickle.loads(pickle.dumps(CUDAGraphs("parts.encoder")))), fit(), rtol=0, atol=0)
    assert counts.replays == 0


@pytest.mark.parametrize(("name", "message"), [("backbone", "has 'parts', 'head'"), ("parts", "its members")])
def test_a_wrong_name_is_refused_on_any_device(name, message):
    with pytest.raises(ValueError, match=message):
        fit(CUDAGraphs(name))


def test_a_module_is_not_taken_for_its_name():
    with pytest.raises(TypeError, match="name of a submodule"):
        CUDAGraphs(nn.Sequential(nn.ReLU()))
