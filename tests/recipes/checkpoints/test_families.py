"""AdaFace, CVLface, arcface_torch's ViT and timm, against plain references with random weights."""

import argparse
import collections
import json
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.callbacks import ModelCheckpoint

from fulgurite.recipes.checkpoints.checkpoint import read_checkpoint
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.errors import UserError

from ..inference.models import noise
from .opening import assert_same_direction, network, refusal
from .references import AdaFace, Transformer, inputs_of

pytestmark = pytest.mark.usefixtures("cwd")
SMALL, FULL = noise(2, 32, 32, 3), noise(2, 112, 112, 3)


class MakesAFile:
    def __reduce__(self):
        return open, ("made", "w")


def under(prefix, plain):
    return {prefix + name: weight for name, weight in plain.weights.items()}


@pytest.fixture(scope="module")
def adaface():
    (plain := AdaFace())(inputs_of(SMALL))
    return plain


@pytest.fixture
def vit():
    (plain := Transformer())(inputs_of(FULL))
    return plain


@pytest.fixture(scope="module")
def lightning_file(adaface, tmp_path_factory):
    state = under("model.", adaface) | {"head.kernel": torch.zeros(10, 5), "head.t": torch.zeros(1)}
    others = {
        "callbacks": {ModelCheckpoint: {"best_model_score": np.float64(0.9), "folder": pathlib.Path("a")}},
        "hyper_parameters": AttributeDict(arch="ir_18", given=argparse.Namespace(lr=0.1), rates=np.ones(2)),
        "more": [collections.defaultdict(list, a=[1]), MakesAFile()],
    }
    torch.save({"state_dict": state, **others}, path := tmp_path_factory.mktemp("adaface") / "ir18.ckpt")
    return path


def test_adaface_takes_bgr_and_nothing_in_its_file_is_run(adaface, lightning_file, cwd, caplog):
    allowed = torch.serialization.get_safe_globals()
    assert_same_direction(network(lightning_file).embed(SMALL), adaface(inputs_of(SMALL, bgr=True)))
    assert "AdaFace" in caplog.text and "preprocess.bgr=true" in caplog.text
    assert not list(cwd.iterdir())
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.slow
def test_adaface_is_finetuned_as_an_rgb_model(adaface, lightning_file, faces):
    line = ["train", "preset=finetune", f"weights={lightning_file}", f"data.root={faces}", "output_dir=run"]
    tiny = ["trainer=cpu", "trainer.max_steps=1", "logger=csv", "data.batch_size=2", "data.num_workers=0"]
    assert main([*line, *tiny, "data.holdout=0.2", "mirror=false"]) == 0  # the backbone is still frozen
    assert_same_direction(network("run").embed(SMALL), adaface(inputs_of(SMALL, bgr=True)))


def test_a_run_that_starts_again_still_reverses_the_colors(adaface, lightning_file, cwd):
    saved = planning.plan("train", ["preset=finetune", f"weights={lightning_file}"]).saved()
    (cwd / "start.json").write_text(json.dumps({"version": 1, "recipe": "face", **saved}))
    stem = planning.plan("train", [f"resume={cwd}"]).source.weights["backbone.input_layer.0.weight"]
    assert torch.equal(stem, adaface.weights["input_layer.0.weight"].flip(1))


def test_without_its_wrapping_the_color_order_is_asked_for(adaface):
    torch.save(adaface.weights, "bare.pt")
    assert "such as: preprocess.bgr=" in refusal("bare.pt")


@pytest.mark.parametrize(
    ("file", "prefix", "config", "text"),
    [
        ("model.pt", "net.", "model.yaml", "color_space: 'BGR'"),
        ("model.safetensors", "model.net.", "config.json", '{"conf": {"color_space": "RGB"}}'),
        ("model.safetensors", "model.net.", "pretrained_model/model.yaml", "color_space: BGR"),
    ],
)
def test_cvlface_states_its_color_order_beside_the_weights(file, prefix, config, text, vit, cwd):
    weights = {name: each for name, each in under(prefix, vit).items() if "mask_token" not in name}
    (torch.save if file.endswith(".pt") else safetensors.torch.save_file)(weights, file)
    assert "preprocess.bgr=" in refusal(cwd)
    (cwd / config).parent.mkdir(exist_ok=True)
    (cwd / config).write_text(text)
    assert_same_direction(network(cwd).embed(FULL), vit(inputs_of(FULL, bgr="BGR" in text)))


def test_arcface_torchs_vit_needs_no_settings(vit, cwd):
    torch.save(vit.weights, "backbone.pth")
    assert_same_direction(network(cwd).embed(FULL), vit(inputs_of(FULL)))


def test_the_heads_of_an_unknown_vit_are_asked_for():
    expected = (plain := Transformer())(inputs_of(FULL), patch=16, heads=2)
    torch.save(plain.weights, "model.pt")
    assert "Add backbone.heads=" in refusal("model.pt")
    assert_same_direction((right := network("model.pt", "backbone.heads=2")).embed(FULL), expected)
    assert right.fingerprint != network("model.pt", "backbone.heads=4").fingerprint


def test_a_missing_or_extra_key_is_named(vit):
    torch.save(vit.weights | {"senet.0.weight": torch.zeros(2)}, "more.pt")
    torch.save({name: each for name, each in vit.weights.items() if name != "norm.bias"}, "less.pt")
    assert "senet.0.weight is [2] in the file" in refusal("more.pt")
    assert "norm.bias is absent in the file" in refusal("less.pt")


def test_face_evolve_is_not_taken_for_adaface():
    shapes = {"input_layer.0": (64, 3, 3, 3), "body.0.res_layer.3": (64, 64, 3, 3), "output_layer.3": (2, 2)}
    torch.save({f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}, "ir50.pth")
    assert "face.evoLVe" in refusal("ir50.pth")


def test_a_users_own_class_gets_the_keys_as_they_are(vit, cwd):
    torch.save(under("net.", vit), "model.pt")
    plan = planning.plan("eval", ["checkpoint=model.pt", "backbone._target_=my.Net"])
    assert "backbone.net.pos_embed" in plan.checkpoint.weights and "heads" not in plan.config["backbone"]


def test_a_damaged_safetensors_file_is_refused(cwd):
    (cwd / "model.safetensors").write_bytes(b"\x10" * 30)
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint(cwd)


@pytest.mark.slow
def test_a_timm_name_gives_its_pooled_features(monkeypatch, cwd):
    import timm

    trunk, create = timm.create_model("test_resnet", num_classes=0).eval(), timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **given: trunk if given["pretrained"] else create(name, **given)
    )
    about = trunk.pretrained_cfg
    pixels = noise(2, *about["input_size"][1:], 3)
    with torch.no_grad():
        expected = trunk(inputs_of(pixels, *([255 * x for x in about[key]] for key in ("mean", "std"))))
    assert_same_direction(network("timm/test_resnet").embed(pixels), expected)

    config = planning.plan("train", ["recipe=face", "weights=test_resnet", "data.root=faces"]).config
    assert (config["backbone"]["name"], config["backbone"]["pretrained"]) == ("test_resnet", True)
    assert (config["weights"], config["augment"]["mean"]) == (None, "auto")
    assert "no checkpoint at" in refusal("test_resnet.pt")
    (cwd / "test_resnet").mkdir()
    assert "no checkpoint at" in refusal("test_resnet")
