"""Weights from elsewhere: evaluated as they are, or trained further."""

from pathlib import Path

import pytest
import torch

from fulgurite.models.iresnet import BLOCKS_PER_STAGE
from fulgurite.recipes.backbones import IResNet, MobileFaceNet, SmallConvNet
from fulgurite.recipes.checkpoints.bare_weights import recognise
from fulgurite.recipes.checkpoints.checkpoint import read_checkpoint
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.config.overrides import quote

from ..running import checkpoint, history, metrics, refusal, train, write_faces

pytestmark = pytest.mark.usefixtures("cwd")
SMALL = ("backbone=small", "backbone.width=4", "backbone.embedding_size=9", "data.image_size=[13,11]")


def backbone_of(run):
    weights = checkpoint(run)["state_dict"]
    return {key.removeprefix("backbone."): weights[key] for key in weights if key.startswith("backbone.")}


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.fixture(scope="module")
def r18(tmp_path_factory):
    path = tmp_path_factory.mktemp("r18") / "backbone.pt"
    torch.save(IResNet(18, embedding_size=6, image_size=(13, 11)).half().state_dict(), path)
    return path


@pytest.mark.parametrize("depth", BLOCKS_PER_STAGE)
def test_every_depth_is_recognised(depth):
    with torch.device("meta"):
        assert recognise(IResNet(depth, embedding_size=33).state_dict()) == (f"iresnet{depth}", 33)


@pytest.mark.parametrize("form", ["plain", "wrapped", "old torch", "trainer's"])
def test_a_state_dict_loads_as_people_save_it(form, cwd):
    weights = MobileFaceNet(embedding_size=5).state_dict()
    content = {
        "wrapped": {f"module._orig_mod.{name}": weight for name, weight in weights.items()},
        "trainer's": {"epoch": 3, "state_dict_backbone": weights},
    }.get(form, weights)
    torch.save(content, "model.pt", _use_new_zipfile_serialization=form != "old torch")
    plan = planning.plan("eval", [f"checkpoint={cwd}"])
    assert (plan.choices["backbone"], plan.config["backbone"]["embedding_size"]) == ("mobilefacenet", 5)
    plan.checkpoint.load_backbone(net := MobileFaceNet(embedding_size=5))
    assert not changed(weights, net.state_dict())


def test_bare_weights_measure_as_their_run_does(trained, cwd):
    torch.save(backbone_of(trained), "backbone.pt")
    common = [
        f"data.root={write_faces(cwd / 'others', 5, prefix='other')}",
        "logger=csv",
        "trainer=cpu",
        "data.batch_size=8",
    ]
    assert main(["eval", f"checkpoint={trained}", "output_dir=run", *common]) == 0
    assert main(["eval", "checkpoint=backbone.pt", "output_dir=bare", *SMALL, *common]) == 0
    assert metrics(cwd / "bare", "val/") == metrics(cwd / "run", "val/") != {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("eval checkpoint={} backbone=iresnet34", "It holds iresnet18, not iresnet34"),
        ("train preset=finetune weights={} backbone=mobilefacenet", "It holds iresnet18, not mobilefacenet"),
        ("train preset=finetune weights={}", "fc.weight is [6, 512] in the file and [6, 25088] in the model"),
        ("train resume={}", "preset=finetune weights="),
        ("eval checkpoint={0} weights={0}", "weights= starts a new run"),
        ("train preset=finetune weights=absent.pt", "no checkpoint at"),
    ],
)
def test_a_misfit_is_refused_before_the_data_is_read(line, words, r18, capsys, cwd):
    assert words in refusal(capsys, *line.format(r18).split(), "data.root=absent")
    assert not list(cwd.iterdir())


def test_finetuning_needs_something_pretrained(faces, capsys):
    line = ["train", "preset=finetune", *SMALL, f"data.root={faces}"]
    assert "nothing is pretrained" in refusal(capsys, *line)


def test_loading_is_strict(capsys):
    weights = SmallConvNet(embedding_size=9, image_size=(13, 11), width=4).state_dict()
    torch.save(weights | {"extra.weight": torch.zeros(2)}, "more.pt")
    del weights["features.running_var"]
    torch.save(weights, "less.pt")
    assert "extra.weight is [2] in the file" in refusal(capsys, "eval", "checkpoint=more.pt", *SMALL)
    assert "running_var is absent in the file" in refusal(capsys, "eval", "checkpoint=less.pt", *SMALL)


def test_the_file_decides_the_backbone_whatever_the_preset(r18, trained):
    config = planning.plan("train", ["preset=ms1mv3", f"weights={r18}"]).config
    assert (config["backbone"]["depth"], config["backbone"]["embedding_size"]) == (18, 6)
    config = planning.plan("train", ["preset=finetune", f"weights={quote(str(trained))}"]).config
    assert (config["backbone"]["width"], config["data"]["image_size"]) == (4, [13, 11])
    assert config["augment"]["mean"] == 0.5


@pytest.mark.slow
def test_finetuning_is_frozen_at_first_and_resumes_without_the_file(trained, cwd):
    torch.save(start := backbone_of(trained), "backbone.pt")
    others = write_faces(cwd / "others", prefix="other")
    tuning = ["preset=finetune", "weights=backbone.pt", "finetune.frozen_epochs=1.4", "schedule=constant"]
    whole = train(others, cwd / "whole", *tuning)
    frozen = train(others, cwd / "frozen", *tuning, "trainer.max_steps=7")
    early = train(others, cwd / "early", *tuning, "trainer.max_steps=1")
    assert not changed(start, backbone_of(frozen))
    assert changed(*(checkpoint(run)["state_dict"] for run in (early, frozen))) == {"head.centers"}
    statistics = {name for name in start if "running" in name or "batches" in name}
    assert changed(start, backbone_of(whole)) == set(start) - statistics
    adapted = train(others, cwd / "adapted", *tuning, "finetune.keep_statistics=false")
    assert changed(start, backbone_of(adapted)) == set(start)

    rates = [group["lr"] for group in checkpoint(whole)["optimizer_states"][0]["param_groups"]]
    assert rates[:2] == pytest.approx([0.02 * 8 / 64, 0.05 * 0.02 * 8 / 64])
    assert history(whole, "train/lr")[10] == pytest.approx(rates[0])

    (cwd / "backbone.pt").unlink()
    assert main(["train", f"resume={frozen}", "trainer.max_steps=-1"]) == 0
    assert not changed(*(checkpoint(run)["state_dict"] for run in (whole, frozen)))
    assert read_checkpoint(whole).class_names[0].startswith("other")


@pytest.fixture
def tiny_timm(faces, monkeypatch):
    """A command that fine-tunes a stand-in for timm's model."""

    def trunk(*_, **__):
        layers = torch.nn.Conv2d(3, 2, (13, 11)), torch.nn.BatchNorm2d(2), torch.nn.Flatten()
        return torch.nn.Sequential(*layers)

    monkeypatch.setattr("fulgurite.recipes.backbones.timm_embedder.create_timm_model", trunk)
    return ["train", "preset=finetune", f"data.root={faces}", "data.image_size=[13,11]", "logger=csv"]


def test_of_a_timm_model_the_new_embedding_layer_learns_at_once(tiny_timm, cwd):
    for steps in (1, 2):
        assert main([*tiny_timm, f"trainer.max_steps={steps}", f"output_dir={steps}", "trainer=cpu"]) == 0
    learnt = changed(backbone_of(cwd / "1"), backbone_of(cwd / "2"))
    assert {name.split(".")[0] for name in learnt} == {"fc", "features"}


def test_fused_sgd_takes_on_a_trunk_that_thaws_at_the_full_rate(tiny_timm):
    tuning = ["finetune.frozen_epochs=1", "finetune.lr_factor=1", "optimizer.fused=true"]
    assert main([*tiny_timm, *tuning, "trainer.max_epochs=2", "output_dir=run"]) == 0
    saved = checkpoint(Path("run"))["optimizer_states"][0]
    assert len(saved["state"]) == sum(len(group["params"]) for group in saved["param_groups"])


def test_bare_weights_are_measured_in_float32(r18):
    assert planning.plan("eval", [f"checkpoint={r18}"]).config["trainer"]["precision"] == "32-true"


def test_an_iresnet_that_lacks_a_block_is_told_which(r18, capsys):
    torch.save({name: w for name, w in torch.load(r18).items() if "layer3.1." not in name}, "odd.pt")
    message = refusal(capsys, "eval", "checkpoint=odd.pt", "data.image_size=[13,11]")
    assert "layer3.1.bn1.weight is absent in the file" in message


def test_finetuning_keeps_mirroring_off(faces, cwd):
    run = train(faces, cwd / "run", "mirror=false", "trainer.max_steps=1")
    assert planning.plan("train", ["preset=finetune", f"weights={run}"]).config["mirror"] is False
