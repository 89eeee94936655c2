from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

from fulgurite.recipes.backbones import IResNet
from fulgurite.recipes.cli import main
from fulgurite.recipes.training import acceleration

from ...support import needs_fp8, needs_gpu
from ..running import TINY, checkpoint, refusal, train

NO_BACKBONE = [word for word in TINY if not word.startswith(("backbone=", "backbone.width", "trainer="))]


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)


@pytest.mark.parametrize(
    ("settings", "run", "wanted"),
    [
        ({}, {}, {"fused", "replayed"}),
        ({}, {"world_size": 8, "strategy": DDPStrategy()}, {"fused", "replayed"}),
        ({}, {"world_size": 8, "strategy": FSDPStrategy()}, {"fused"}),
        ({"cuda_graphs": True, "fuse": False}, {}, {"compiled", "replayed"}),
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


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("trainer=cpu", "do not run on cpu here.\nSet backbone.precision=null."),
        ("compile=true", "which compile=true does without"),
        ("fuse=false", "which fuse=false does without.\nSet fuse=true, or"),
        ("trainer.sync_batchnorm=true", "which trainer.sync_batchnorm=true does without"),
        (
            "finetune.keep_statistics=true",
            "which finetune.keep_statistics=true does without.\nSet finetune.keep_statistics=false, or",
        ),
        ("backbone=irnet", "It comes with backbone=iresnet18"),
        ("recipe=classify", "which recipe=classify does without"),
        ("backbone.precision=int8", "backbone.precision=int8 must be fp8 or null."),
        ("backbone.precision=bf16", "must be fp8 or null.\nFor 16 bits, leave it out and set trainer."),
        pytest.param(
            "trainer.precision=32-true",
            "not in torch.float32.\nSet trainer.precision=bf16-mixed",
            marks=needs_fp8,
        ),
    ],
)
def test_fp8_is_refused_where_it_cannot_apply(capsys, faces, cwd, extra, message):
    line = *NO_BACKBONE, "backbone=iresnet18", f"data.root={faces}", "backbone.precision=fp8", extra
    assert message in refusal(capsys, "train", *line, "output_dir=run")
    assert not (cwd / "run").exists()


@pytest.mark.slow
def test_a_checkpoint_trained_in_fp8_serves_any_device(faces, cwd, capsys):
    line = *NO_BACKBONE, "backbone=iresnet18", "trainer=cpu", f"data.root={faces}", "trainer.max_steps=1"
    assert main(["train", *line, "output_dir=run"]) == 0
    path = cwd / "run" / "checkpoints" / "last.ckpt"
    saved = torch.load(path)
    saved["fulgurite"]["settings"]["values"]["backbone.precision"] = "fp8"
    torch.save(saved, path)
    assert main(["eval", f"checkpoint={path}", "trainer=cpu", "logger=csv", "output_dir=eval"]) == 0
    assert main(["train", *line, f"weights={path}", "output_dir=tuned"]) == 0
    tune = "train", "preset=finetune", f"weights={path}", f"data.root={faces}", "backbone.precision=fp8"
    assert "finetune.keep_statistics=true does without" in refusal(capsys, *tune)
    resume = "train", f"resume={path}", "trainer.max_steps=2"
    assert "backbone.precision=null" in refusal(capsys, *resume)
    assert main([*resume, "backbone.precision=null"]) == 0


def own_backbone(embedding_size, image_size, precision=None):
    return IResNet(18, embedding_size=embedding_size, image_size=image_size, precision=precision)


@pytest.mark.slow
def test_fp8_under_a_users_own_target_is_checked_and_not_passed_on(faces, cwd, capsys):
    own = f"backbone._target_={__name__}.own_backbone"
    line = "train", *NO_BACKBONE, "trainer=cpu", f"data.root={faces}", "trainer.max_steps=1"
    assert "fp8 cannot train here" in refusal(capsys, *line, own, "+backbone.precision=fp8")
    assert main([*line, own, "output_dir=run"]) == 0
    saved = torch.load(path := cwd / "run" / "checkpoints" / "last.ckpt")
    saved["fulgurite"]["settings"]["values"]["backbone.precision"] = "fp8"
    torch.save(saved, path)
    assert main([*line, own, f"weights={path}", "output_dir=tuned"]) == 0


@needs_gpu
@pytest.mark.parametrize(
    "extra",
    [
        "backbone=iresnet18 data.num_workers=2 data.cache_gib=0",
        "backbone=iresnet18 trainer.precision=16-mixed trainer.accumulate_grad_batches=2",
        "backbone=iresnet18 trainer.strategy=ddp",
        pytest.param("backbone=iresnet18 backbone.precision=fp8", marks=needs_fp8),
        "backbone=small compile=true",
    ],
)
def test_a_run_ends_alike_with_and_without_graphs(faces, tmp_path, extra):
    settings = [*NO_BACKBONE, f"data.root={faces}", "trainer.benchmark=false", *extra.split()]
    for graphs in ("true", "false"):
        assert main(["train", *settings, f"cuda_graphs={graphs}", f"output_dir={tmp_path / graphs}"]) == 0
    weights = [checkpoint(tmp_path / graphs)["state_dict"] for graphs in ("true", "false")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
