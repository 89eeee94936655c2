import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.model.convnets import ResNet, Vgg16
from fulgurite.recipes.wsddn.model.dinov2 import Dinov2

WIDTH = 128


def write_dinov2(folder, **changes):
    """One layer of random weights, in the Hub's layout."""
    shapes = {"embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "layernorm": (WIDTH,)}
    layer = {f"attention.attention.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    layer |= {"attention.output.dense": (WIDTH, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    layer |= {"mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH)}
    shapes |= {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    files = {f"{name}.weight": shape for name, shape in shapes.items()}
    files |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    files |= {f"encoder.layer.0.layer_scale{n}.lambda1": (WIDTH,) for n in (1, 2)}
    files |= {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.mask_token": (1, WIDTH)}
    files |= {"embeddings.position_embeddings": (1, 17, WIDTH)}
    folder.mkdir(exist_ok=True)
    save_file({name: torch.randn(shape) / 5 for name, shape in files.items()}, folder / "model.safetensors")
    config = {"model_type": "dinov2", "hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | {"image_size": 56, "patch_size": 14} | changes))
    return str(folder)


def test_dinov2_and_its_attention_equal_transformers_on_a_non_square_image(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder, images = write_dinov2(tmp_path), torch.randn(2, 3, 42, 98)
    theirs = transformers.Dinov2Model.from_pretrained(folder, attn_implementation="eager")
    trunk, wanted = Dinov2(folder), theirs(images, output_attentions=True)
    features, attention = trunk.with_attention(images)
    assert torch.equal(features, trunk(images))
    tokens, from_class_token = wanted.last_hidden_state[:, 1:], wanted.attentions[-1][:, :, 0, 1:]
    torch.testing.assert_close(3 * features.flatten(2).mT, tokens, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(attention, from_class_token.mean(1).view(2, 3, 7))


def test_dinov2_equals_timm_at_its_own_size_and_is_rebuilt_from_its_state(tmp_path):
    trunk, images = Dinov2(write_dinov2(tmp_path)), torch.randn(2, 3, 56, 56)
    torch.testing.assert_close(3 * trunk(images).flatten(2).mT, trunk.vit.forward_features(images)[:, 1:])
    assert not any(p.requires_grad for p in trunk.parameters())
    again = Dinov2("nowhere", frozen=False, weights=trunk.vit.state_dict())
    assert all(p.requires_grad for p in again.parameters())
    assert again(images[..., :28]).shape == (2, WIDTH, 4, 2)
    torch.testing.assert_close(again(images[..., :28]), trunk(images[..., :28]))


@pytest.mark.parametrize(
    "changes", [{"model_type": "vit"}, {"use_swiglu_ffn": True}, {"num_attention_heads": 4}]
)
def test_other_models_are_refused_by_name(changes, tmp_path):
    with pytest.raises(UserError, match="not DINOv2 small, base or large"):
        Dinov2(write_dinov2(tmp_path, **changes))


@pytest.mark.parametrize("dilated", [False, True])
def test_vgg16_has_stride_8_and_its_own_hidden_layers(dilated):
    with torch.device("meta"):
        trunk = Vgg16(pretrained=False, dilated=dilated)
        assert trunk(torch.zeros(1, 3, 688, 917)).shape == (1, 512, 86, 114)
    convolutions = [layer for layer in trunk.layers if isinstance(layer, torch.nn.Conv2d)]
    assert [layer.weight.requires_grad for layer in convolutions] == [False] * 4 + [True] * 9
    assert [layer.dilation[0] for layer in convolutions] == [1] * 10 + [1 + dilated] * 3
    assert [list(layer.weight.shape) for layer in trunk.hidden_layers(25088, 9)] == [
        [4096, 25088],
        [4096, 4096],
    ]
    assert not any(isinstance(value, tuple) for value in vars(trunk).values())


def test_a_resnet_comes_from_a_folder_and_keeps_its_statistics(tmp_path):
    model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    trunk = ResNet(str(tmp_path)).train()
    assert trunk(torch.randn(1, 3, 32, 96)).shape == (1, trunk.channels, 2, 6)
    assert trunk.architecture == "test_resnet"
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in trunk.net.state_dict().items())
