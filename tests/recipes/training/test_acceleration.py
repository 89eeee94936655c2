from types import SimpleNamespace

import pytest
import torch

from fulgurite.recipes.backbones import IResNet
from fulgurite.recipes.cli import main
from fulgurite.recipes.training import acceleration

from ...support import needs_gpu
from ..running import TINY, checkpoint, refusal, train


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


@pytest.mark.parametrize(
    ("settings", "run", "wanted"),
    [
        ({}, {}, {"fused", "replayed"}),
        ({}, {"world_size": 8}, {"fused"}),
        ({"cuda_graphs": True}, {"world_size": 8}, {"fused", "replayed"}),
        ({"cuda_graphs": False, "compile": False}, {}, {"fused"}),
        ({"compile": True}, {}, {"compiled"}),
        ({"fuse": False}, {}, {"compiled"}),
        ({"fuse": False}, {"global_step": 5500}, set()),
        ({"finetune": {"keep_statistics": True}}, {}, {"compiled"}),
    ],
)
def test_what_a_long_run_on_a_gpu_gets(monkeypatch, settings, run, wanted):
    taken = set()
    monkeypatch.setattr(acceleration, "use_triton", lambda _: True)
    monkeypatch.setattr(acceleration, "can_compile", lambda *_, **__: True)
    monkeypatch.setattr(acceleration, "compile_for_training", lambda _: taken.add("compiled"))
    monkeypatch.setattr(acceleration, "replay_in_training", lambda *_: taken.add("replayed"))
    with torch.device("meta"):
        net = IResNet(18)
    task = SimpleNamespace(backbone=net, modules=net.modules, device=torch.device("cuda"))
    usual = {"estimated_stepping_batches": 6000, "global_step": 0, "accumulate_grad_batches": 1}
    config = {"fuse": None, "compile": None, "cuda_graphs": None} | settings
    acceleration.Acceleration(config).on_train_start(SimpleNamespace(**usual | {"world_size": 1} | run), task)
    assert taken | ({"fused"} if net.fused else set()) == wanted


@pytest.mark.parametrize("key", ["fuse", "compile", "cuda_graphs"])
def test_a_switch_takes_no_other_value(capsys, faces, cwd, key):
    assert f"{key}=fast must be" in refusal(capsys, "train", *TINY, f"data.root={faces}", f"{key}=fast")


def test_fusing_and_compiling_exclude_each_other(capsys, faces, cwd):
    assert "Leave one out" in refusal(
        capsys, "train", *TINY, f"data.root={faces}", "fuse=true", "compile=true"
    )


def test_fusion_that_cannot_be_had_is_reported(caplog, faces, tmp_path):
    train(faces, tmp_path, "fuse=true", "trainer.max_steps=1")
    assert "fuse=true has no effect" in caplog.text


@needs_gpu
@pytest.mark.parametrize(
    "extra",
    [
        "backbone=iresnet18 data.num_workers=2 data.cache_gib=0",
        "backbone=iresnet18 trainer.precision=16-mixed trainer.accumulate_grad_batches=2",
        "backbone=iresnet18 trainer.strategy=ddp",
        "backbone=small compile=true",
    ],
)
def test_a_run_ends_alike_with_and_without_graphs(faces, tmp_path, extra):
    settings = [word for word in TINY if not word.startswith(("backbone=", "backbone.width", "trainer="))]
    settings += [f"data.root={faces}", "trainer.benchmark=false", *extra.split()]
    for graphs in ("true", "false"):
        assert main(["train", *settings, f"cuda_graphs={graphs}", f"output_dir={tmp_path / graphs}"]) == 0
    weights = [checkpoint(tmp_path / graphs)["state_dict"] for graphs in ("true", "false")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
