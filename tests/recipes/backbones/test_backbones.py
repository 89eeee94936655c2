import pytest
import torch
import torch.nn.functional as F

from fulgurite.recipes.backbones import MobileFaceNet, SmallConvNet, TimmEmbedder
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.training.trainer import build_trainer


def mobilefacenet_by_its_keys(weights, x):
    """The published network, written over its state dict. Every weight is used up."""

    def norm(x, name):
        weights.pop(f"{name}.num_batches_tracked")
        parts = [weights.pop(f"{name}.{part}") for part in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(x, *parts)

    def unit(x, name, shape, stride=1, padding=0, linear=False):
        kernel = weights.pop(f"{name}.layers.0.weight")
        assert kernel.shape == shape
        x = norm(F.conv2d(x, kernel, None, stride, padding, 1, x.shape[1] // shape[1]), f"{name}.layers.1")
        return x if linear else F.prelu(x, weights.pop(f"{name}.layers.2.weight"))

    def bottleneck(x, name, hidden, outputs, stride):
        x = unit(x, f"{name}.layers.0", (hidden, x.shape[1], 1, 1))
        x = unit(x, f"{name}.layers.1", (hidden, 1, 3, 3), stride, 1)
        return unit(x, f"{name}.layers.2", (outputs, hidden, 1, 1), linear=True)

    x = unit(unit(x, "layers.0", (128, 3, 3, 3), 2, 1), "layers.1", (128, 2, 3, 3), 1, 1)
    for place, hidden, width, count in ((2, 128, 128, 4), (4, 256, 256, 6), (6, 512, 256, 2)):
        x = bottleneck(x, f"layers.{place}", hidden, width, 2)
        for index in range(count):
            x = x + bottleneck(x, f"layers.{place + 1}.layers.{index}", width, width, 1)
    x = unit(x, "conv_sep", (512, 256, 1, 1))
    x = unit(x, "features.layers.0", (512, 1, *x.shape[2:]), linear=True).flatten(1)
    x = norm(F.linear(x, weights.pop("features.layers.2.weight")), "features.layers.3")
    assert not weights
    return x


@pytest.mark.parametrize("size", [(112, 112), (49, 23)])
def test_mobilefacenet_is_the_published_network(size):
    torch.manual_seed(0)
    net, images = MobileFaceNet(embedding_size=7, image_size=size), torch.randn(3, 3, *size)
    with torch.no_grad():
        for module in net.modules():
            module.momentum = 1.0  # or the untrained statistics would let the signal fade
        net(images)
        expected = mobilefacenet_by_its_keys(net.state_dict(), images)
        assert expected.std(0).min() > 0.1
        torch.testing.assert_close(net.eval()(images), expected)


@pytest.mark.parametrize("size", [(8, 8), (9, 17), (28, 28), (33, 21)])
def test_small_convnet_takes_any_size(size):
    assert SmallConvNet(embedding_size=5, image_size=size, width=4)(torch.randn(3, 3, *size)).shape == (3, 5)


# A transformer that needs img_size, and a convnet whose output is wider than its num_features.
@pytest.mark.parametrize("name", ["test_vit", "mobilenetv3_small_050"])
def test_timm_models_train(name):
    pytest.importorskip("timm")
    net = TimmEmbedder(name, embedding_size=5, image_size=(48, 32))
    assert all(module.training for module in net.modules())
    embeddings = net(torch.randn(3, 3, 48, 32))
    embeddings.square().sum().backward()
    assert embeddings.shape == (3, 5)
    assert all(weight.grad is not None for weight in net.parameters())


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("resnet81", 32, "Did you mean resnet18"), ("resnet18.nope", 32, "nope"), ("test_vit", 8, "8×8")],
)
def test_timm_mistakes_are_named(name, size, message):
    pytest.importorskip("timm")
    with pytest.raises(UserError, match=message):
        TimmEmbedder(name, image_size=(size, size))


def test_synced_batchnorm_keeps_timms_activations():
    net, images = TimmEmbedder("test_efficientnet", image_size=(33, 21)), torch.randn(4, 3, 33, 21)
    for module in net.modules():
        module.momentum = 1.0
    net(images)
    expected = net.eval()(images)
    trainer = build_trainer({"_target_": "lightning.Trainer", "sync_batchnorm": True, "max_epochs": 1})
    synced = trainer._accelerator_connector._layer_sync.apply(net)
    assert isinstance(synced.features, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(synced(images), expected)
