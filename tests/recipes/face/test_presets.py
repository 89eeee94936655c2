import pytest
import torch

from fulgurite.recipes.cli import main
from fulgurite.recipes.config import composition, planning
from fulgurite.recipes.face.recipe import initial_backbone

from ..running import TINY, checkpoint, history, refusal, train


@pytest.mark.parametrize(
    ("preset", "m2", "m3", "decay", "sample_rate", "lr", "gpus", "warmup"),
    [
        ("ms1mv3", 0.5, 0, 5e-4, 1, 0.1, 8, 0),
        ("glint360k", 0, 0.4, 1e-4, 1, 0.1, 8, 0),
        ("webface4m", 0, 0.4, 5e-4, 1, 0.1, 8, 0),
        ("webface42m", 0, 0.4, 5e-4, 0.2, 0.4, 32, 2),
    ],
)
def test_a_preset_has_the_published_settings(preset, m2, m3, decay, sample_rate, lr, gpus, warmup):
    config = composition.flatten(planning.plan("train", [f"preset={preset}", "data.root=faces"]).config)
    published = {
        **{"margin.scale": 64, "margin.m1": 1, "margin.m2": m2, "margin.m3": m3, "margin.slope": "unit"},
        **{"optimizer.lr": lr, "optimizer.momentum": 0.9, "optimizer.weight_decay": decay},
        **{"schedule.decay": "linear", "trainer.max_epochs": 20, "trainer.gradient_clip_val": 5},
        **{"data.batch_size": 128, "reference_batch": gpus * 128, "backbone.embedding_size": 512},
        **{"head.sample_rate": sample_rate, "augment.flip": 0.5, "augment.degrees": 0, "data.holdout": 0},
        **{"schedule.warmup_epochs": warmup, "schedule.decay_after_warmup": True},
        **{"init": "arcface_torch", "sum_gradients": True, "head.sparse_updates": False},
    }
    assert {key: config[key] for key in published} == published


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [[], ["+optimizer.dampening=0"]], ids=["centres' own", "torch's"])
def test_the_rate_follows_the_images_of_a_step(optimizer, faces, tmp_path):
    common = ["preset=glint360k", "trainer.accumulate_grad_batches=2", "trainer.devices=1", *optimizer]
    scaled = train(faces, tmp_path / "scaled", *common)
    by_hand = "reference_batch=null", "sum_gradients=false", f"optimizer.lr={0.1 / 64}"
    typed = train(faces, tmp_path / "typed", *common, *by_hand)
    assert history(scaled, "train/lr") == history(typed, "train/lr") != {}
    ours, theirs = (checkpoint(run)["state_dict"] for run in (scaled, typed))
    assert all(ours[name].equal(theirs[name]) for name in ours)
    assert checkpoint(scaled)["fulgurite"]["settings"]["values"]["optimizer.lr"] == 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "weight", "deviation"),
    [
        ("preset=ms1mv3 backbone=iresnet18", "layer3.1.conv1.weight", 0.1),
        ("preset=ms1mv3 backbone=iresnet18", "layer4.0.downsample.0.weight", 0.1),
        ("preset=ms1mv3 backbone=iresnet18", "fc.weight", (3 * 512) ** -0.5),
        ("preset=ms1mv3 backbone=mobilefacenet", "conv_sep.layers.0.weight", (2 / 512) ** 0.5),
        ("preset=lfw", "layer3.1.conv1.weight", (3 * 256 * 9) ** -0.5),
    ],
)
def test_a_backbone_starts_as_its_preset_was_tuned(line, weight, deviation):
    backbone = initial_backbone(planning.plan("train", [*line.split(), "data.root=faces"]), (16, 16))
    assert backbone.get_parameter(weight).std().item() == pytest.approx(deviation, rel=0.02)


def center_momentum(run):
    moments = checkpoint(run)["optimizer_states"][0]["state"]
    return moments[max(moments)]["momentum_buffer"]


@pytest.mark.slow
def test_batches_beyond_the_reference_are_summed(faces, tmp_path):
    """Four batches of 8 images make the one step, whose gradient is then the momentum."""
    common = ["preset=glint360k", "trainer.accumulate_grad_batches=4", "trainer.max_steps=1"]
    common += ["optimizer.weight_decay=0", "trainer.devices=1"]
    mean = center_momentum(train(faces, tmp_path / "mean", *common, "sum_gradients=false"))
    for reference, summed, rate in [("null", 4, 0.1), (4, 4, 0.2), (16, 2, 0.1), (32, 1, 0.1)]:
        run = train(faces, tmp_path / str(reference), *common, f"reference_batch={reference}")
        torch.testing.assert_close(center_momentum(run), summed * mean)
        group, _ = checkpoint(run)["optimizer_states"][0]["param_groups"]
        assert group["initial_lr"] == pytest.approx(rate)


def test_webface42m_decays_every_centre(faces, tmp_path):
    run = train(faces, tmp_path, "preset=webface42m", "trainer.max_steps=1", "data.batch_size=2")
    centers, momentum = checkpoint(run)["state_dict"]["head.centers"], center_momentum(run)
    only_decayed = torch.isclose(momentum, 5e-4 * centers, rtol=1e-3, atol=0).all(1)
    assert len(centers) - 2 <= only_decayed.sum() < len(centers)


def test_a_run_from_before_a_key_goes_on_as_it_began(faces, tmp_path):
    train(faces, tmp_path, "preset=webface42m", "margin=magface", "trainer.max_steps=1")
    keys = "sum_gradients", "schedule.decay_after_warmup", "margin.easy_margin", "head.sparse_updates"
    content = checkpoint(tmp_path)
    for key in keys:
        del content["fulgurite"]["settings"]["values"][key]
    torch.save(content, tmp_path / "checkpoints" / "last.ckpt")
    config = composition.flatten(planning.plan("train", [f"resume={tmp_path}"]).config)
    assert [config[key] for key in keys] == [False, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [("magface", "arcface"), ("arcface", "magface")])
def test_the_last_scale_learns_in_a_run_that_began_with_magface(first, then, faces, tmp_path):
    line = [each for each in TINY if not each.startswith("backbone")]
    line += [f"data.root={faces}", f"output_dir={tmp_path}", f"margin={first}", "trainer.max_steps=1"]
    assert main(["train", *line]) == 0
    before = checkpoint(tmp_path)["state_dict"]["backbone.features.weight"]
    assert main(["train", f"resume={tmp_path}", f"margin={then}", "trainer.max_steps=2"]) == 0
    after = checkpoint(tmp_path)["state_dict"]["backbone.features.weight"]
    assert [bool((before != 1).any()), bool((after != before).any())] == [first == "magface"] * 2


@pytest.mark.parametrize("setting", ["init=xavier", "sum_gradients=2", "head.sparse_updates=2"])
def test_a_wrong_value_is_named(setting, faces, tmp_path, capsys):
    line = *TINY, f"data.root={faces}", f"output_dir={tmp_path}", setting
    assert f"{setting} must be" in refusal(capsys, "train", *line)
