import copy

import pytest
import torch
from torch import nn

from fulgurite.recipes.backbones import IResNet, iresnet

from ...support import needs_gpu, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def walks(monkeypatch):
    """One entry for each batch that took the fused kernels."""
    calls, trunk = [], iresnet.fused_trunk
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(iresnet, "fused_trunk", lambda *inputs: calls.append(1) or trunk(*inputs))
    return calls


def fused_net(size):
    net = IResNet(18, embedding_size=5, image_size=size).to(DEVICE, memory_format=torch.channels_last)
    net.fused = True
    return net


def one_step(net, images):
    """The embeddings, all gradients and all running statistics."""
    embeddings = net(images)
    (embeddings.double() * torch.arange(embeddings.numel()).sin().view(-1, 5).to(DEVICE)).sum().backward()
    gradients = [parameter.grad.flatten() for parameter in net.parameters() if parameter.requires_grad]
    return embeddings, torch.cat(gradients), torch.cat([buffer.flatten() for buffer in net.buffers()])


def test_a_step_equals_the_plain_one_in_float64(walks):
    net, images = fused_net((11, 7)), torch.randn(8, 3, 11, 7, device=DEVICE)
    exact = copy.deepcopy(net).double()
    embeddings, gradients, statistics = map(
        relative_error, one_step(net, images), one_step(exact, images.double())
    )
    assert embeddings < 2e-5 and statistics < 2e-5
    assert gradients < 2e-3  # a PReLU's input within rounding of 0 may take either slope
    assert len(walks) == 1
    assert list(net.state_dict()) == list(IResNet(18).state_dict())


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_it_is_as_near_to_float64_as_torch_is(walks, dtype):
    net, images = fused_net((37, 28)), torch.randn(32, 3, 37, 28, device=DEVICE)
    plain, wanted = copy.deepcopy(net), one_step(copy.deepcopy(net).double(), images.double())
    plain.fused = False
    with torch.autocast(DEVICE, dtype):
        steps = one_step(net, images), one_step(plain, images)
    for ours, torchs, exact in zip(*steps, wanted, strict=True):
        assert relative_error(ours, exact) < 1.2 * relative_error(torchs, exact)
    assert len(walks) == 1


def test_evaluation_frozen_norms_and_tracing_stay_plain(walks):
    images = torch.randn(2, 3, 5, 4, device=DEVICE)
    fused_net((5, 4)).eval()(images)
    frozen = fused_net((5, 4))
    frozen.layer3[0].downsample[1].eval()
    frozen(images)
    graph = torch.export.export(fused_net((5, 4)), (images,))
    assert "batch_norm" in str(graph) and not walks


def test_synchronised_norms_stay_plain(walks):
    nn.SyncBatchNorm.convert_sync_batchnorm(fused_net((5, 4)))(torch.randn(2, 3, 5, 4, device=DEVICE))
    assert not walks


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
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_a_changed_trunk_is_not_taken_for_the_standard_one(change):
    with torch.device("meta"):
        net = IResNet(18, embedding_size=7, image_size=(9, 30), dropout=0.1)
        assert net.is_standard() and not change(net).is_standard()
