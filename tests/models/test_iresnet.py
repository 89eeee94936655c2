import pytest
import torch

from fulgurite import models
from fulgurite.models import IResNet


def batch_norm(name, width):
    shapes = {f"{name}.{part}": (width,) for part in ("weight", "bias", "running_mean", "running_var")}
    return shapes | {f"{name}.num_batches_tracked": ()}


def published_shapes(blocks):
    shapes = {"conv1.weight": (64, 3, 3, 3), "prelu.weight": (64,)} | batch_norm("bn1", 64)
    inputs = 64
    for stage, (width, count) in enumerate(zip((64, 128, 256, 512), blocks, strict=True), start=1):
        shapes[f"layer{stage}.0.downsample.0.weight"] = (width, inputs, 1, 1)
        shapes |= batch_norm(f"layer{stage}.0.downsample.1", width)
        for block in (f"layer{stage}.{index}" for index in range(count)):
            shapes[f"{block}.conv1.weight"] = (width, inputs, 3, 3)
            shapes[f"{block}.conv2.weight"] = (width, width, 3, 3)
            shapes[f"{block}.prelu.weight"] = (width,)
            for name, channels in (("bn1", inputs), ("bn2", width), ("bn3", width)):
                shapes |= batch_norm(f"{block}.{name}", channels)
            inputs = width
    shapes |= {"fc.weight": (512, 25088), "fc.bias": (512,)}
    return shapes | batch_norm("bn2", 512) | batch_norm("features", 512)


@pytest.mark.parametrize(
    ("depth", "blocks"),
    [
        (18, (2, 2, 2, 2)),
        (34, (3, 4, 6, 3)),
        (50, (3, 4, 14, 3)),
        (100, (3, 13, 30, 3)),
        (200, (6, 26, 60, 6)),
    ],
)
def test_iresnet_has_the_published_keys(depth, blocks):
    with torch.device("meta"):
        net = getattr(models, f"iresnet{depth}")()
    assert {key: tuple(value.shape) for key, value in net.state_dict().items()} == published_shapes(blocks)
    assert [name for name, weight in net.named_parameters() if not weight.requires_grad] == [
        "features.weight"
    ]


def test_iresnet_gives_the_same_embeddings_in_channels_last():
    net, images = IResNet(embedding_size=7, image_size=(33, 18)).eval(), torch.randn(2, 3, 33, 18)
    with torch.no_grad():
        expected = net(images)
        net.to(memory_format=torch.channels_last)
        actual = net(images.contiguous(memory_format=torch.channels_last))
    assert expected.shape == (2, 7)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_the_first_argument_is_the_embedding_size():
    with torch.device("meta"):
        assert models.iresnet18(7)(torch.empty(2, 3, 112, 112)).shape == (2, 7)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: IResNet(101), r"depth 101.*50, 100, 200"),
        (lambda: models.iresnet50(precision="bf16"), "no precision='bf16'.*autocast"),
        (lambda: models.iresnet50(False), "embedding_size must be 1 or more"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
