import copy

import pytest
import torch
from torch import nn

from fulgurite.models import IResNet, iresnet

from ..support import needs_gpu, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def fused_calls(monkeypatch):
    """One entry for each batch that took the fused kernels."""
    calls, trunk = [], IResNet._fused_trunk
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(IResNet, "_fused_trunk", lambda *inputs: calls.append(1) or trunk(*inputs))
    return calls


def fused_net(size):
    return IResNet(18, embedding_size=5, image_size=size).to(DEVICE, memory_format=torch.channels_last)


def one_step(net, images):
    """The embeddings, all gradients and all running statistics."""
    embeddings = net(images)
    (embeddings.double() * torch.arange(embeddings.numel()).sin().view(-1, 5).to(DEVICE)).sum().backward()
    gradients = [parameter.grad.flatten() for parameter in net.parameters() if parameter.requires_grad]
    return embeddings, torch.cat(gradients), torch.cat([buffer.flatten() for buffer in net.buffers()])


@pytest.mark.slow
def test_a_step_equals_the_plain_one_in_float64(fused_calls, monkeypatch):
    if DEVICE == "cpu":  # the interpreter's time goes by programs; the ops' own tests keep the real tiles
        channels = pytest.importorskip("triton.language").constexpr(64)
        for name in ("batch_norm", "batch_norm_backward"):
            monkeypatch.setattr(f"fulgurite.kernels.resnet.{name}.SUMMED_CHANNELS", channels)
    net, images = fused_net((11, 7)), torch.randn(8, 3, 11, 7, device=DEVICE)
    exact = copy.deepcopy(net).double()
    embeddings, gradients, statistics = map(
        relative_error, one_step(net, images), one_step(exact, images.double())
    )
    assert embeddings < 2e-5 and statistics < 2e-5
    assert gradients < 2e-3  # a PReLU's input within rounding of 0 may take either slope
    assert len(fused_calls) == 1
    assert list(net.state_dict()) == list(IResNet(18).state_dict())


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_it_is_as_near_to_float64_as_torch_is(fused_calls, dtype):
    net, images = fused_net((37, 28)), torch.randn(32, 3, 37, 28, device=DEVICE)
    plain, wanted = copy.deepcopy(net), one_step(copy.deepcopy(net).double(), images.double())
    plain.fused = False
    with torch.autocast(DEVICE, dtype):
        steps = one_step(net, images), one_step(plain, images)
    for ours, torchs, exact in zip(*steps, wanted, strict=True):
        assert relative_error(ours, exact) < 1.2 * relative_error(torchs, exact)
    assert len(fused_calls) == 1


@pytest.mark.slow
def test_evaluation_frozen_norms_and_tracing_stay_plain(fused_calls):
    images = torch.randn(2, 3, 5, 4, device=DEVICE)
    fused_net((5, 4)).eval()(images)
    frozen = fused_net((5, 4))
    frozen.layer3[0].downsample[1].eval()
    frozen(images)
    graph = torch.export.export(fused_net((5, 4)), (images,))
    assert "batch_norm" in str(graph) and not fused_calls


def test_synchronised_norms_stay_plain(fused_calls):
    nn.SyncBatchNorm.convert_sync_batchnorm(fused_net((5, 4)))(torch.randn(2, 3, 5, 4, device=DEVICE))
    assert not fused_calls


@pytest.fixture
def choices(monkeypatch):
    """One entry for each batch that chose the fused kernels, which do not run."""
    calls = []
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    monkeypatch.setattr(IResNet, "_fused_trunk", lambda _, x: calls.append(1) or x.new_ones(len(x), 512))
    return calls


def test_each_call_chooses_its_path_afresh(choices):
    net, images, hooked = fused_net((5, 4)), torch.randn(2, 3, 5, 4, device=DEVICE), []
    with net.layer2[0].bn2.register_forward_hook(lambda *_: hooked.append(1)):
        net(images)
    assert hooked and not choices
    with net.fc.register_forward_hook(lambda *_: None):
        net(images)
    net.layer4.append(nn.Identity())
    net(images)
    del net.layer4[-1]
    net.fused = False
    net(images)
    assert len(choices) == 1


@pytest.mark.slow
def test_compiling_and_fx_tracing_stay_plain(choices):
    net, images = fused_net((5, 4)), torch.randn(2, 3, 5, 4, device=DEVICE)
    assert "layer4" in torch.fx.symbolic_trace(net).code
    torch.compile(net, backend="eager", fullgraph=True)(images)
    assert not choices


@needs_gpu
def test_it_fuses_as_it_comes_on_a_gpu_and_not_on_the_cpu(fused_calls, monkeypatch):
    """Weights in NCHW, and no setting made."""
    monkeypatch.delenv("FULGURITE_BACKEND")
    net, images = iresnet.iresnet18(5), torch.randn(8, 3, 112, 112)
    net(images)
    assert not fused_calls
    net, images = net.cuda(), images.cuda()
    exact = copy.deepcopy(net).double()
    errors = map(relative_error, one_step(net, images), one_step(exact, images.double()))
    assert max(errors) < 2e-2 and len(fused_calls) == 1


class OwnStem(IResNet):
    def stem(self, images):
        return super().stem(images).relu()


class OwnBlock(iresnet.ResidualBlock):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda net: OwnStem(18),
        lambda net: net.layer2.append(nn.Dropout2d()) and net,
        lambda net: setattr(net.layer3[1], "prelu", nn.PReLU()) or net,
        lambda net: setattr(net, "conv1", nn.Conv2d(3, 64, 3, stride=2, padding=1, bias=False)) or net,
        lambda net: net.layer4.add_module("1", OwnBlock(512, 512, 1)) or net,
        lambda net: setattr(net, "conv1", nn.Conv2d(3, 64, 3, padding=1)) or net,
        lambda net: setattr(net.layer1[0].downsample[0], "stride", (1, 1)) or net,
        lambda net: setattr(net.layer1[1], "forward", torch.relu) or net,
        lambda net: setattr(net, "stem", torch.relu) or net,
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_a_changed_trunk_is_not_taken_for_the_standard_one(change):
    with torch.device("meta"):
        net = IResNet(18, embedding_size=7, image_size=(9, 30), dropout=0.1)
        assert net.is_standard() and not change(net).is_standard()
