"""The other ways to start a Trainer: on several ranks, from YAML, and from ``pytorch_lightning``."""

import importlib.util
import os
import runpy
import sys
from unittest import mock

import lightning.pytorch
import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch.testing import assert_close

from fulgurite import Augment, GPUAugmentation
from fulgurite.callbacks import base

from ..processes import start_processes
from . import two_ranks
from .recorder import Recorder, Recording, all_differ, make_images, make_trainer, repeat


@pytest.mark.slow
@pytest.mark.usefixtures("quick_spawn")
def test_ranks_draw_differently_resume_their_own_draws_and_gather_metrics(tmp_path):
    with mock.patch.dict(os.environ):
        for leftover in ("PL_GLOBAL_SEED", "MASTER_PORT", "LOCAL_RANK"):  # from other tests' Trainers
            os.environ.pop(leftover, None)
        two_ranks.train("ddp_spawn", tmp_path / "unbroken")
        start_processes(two_ranks.resume, (find_free_network_port(), tmp_path), 2)

    unbroken = [torch.load(tmp_path / f"unbroken{rank}.pt") for rank in range(2)]
    assert [len(batches) for batches in unbroken] == [3, 3]
    assert all_differ(unbroken[0] + unbroken[1])
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"resumed{rank}.pt"), unbroken[rank][1:], rtol=0, atol=0)


def test_works_in_a_pytorch_lightning_trainer():
    package = pytest.importorskip("pytorch_lightning")
    module = type("Recorder", (Recording, package.LightningModule), {})()
    callback = GPUAugmentation(Augment(flip=1))
    assert isinstance(callback, package.Callback)
    make_trainer(callback, package=package).fit(module, repeat(make_images(), 1))
    assert_close(module.seen["train"], [make_images().flip(-1) / 255])


def test_pytorch_lightning_need_not_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    assert importlib.util.find_spec("pytorch_lightning") is None
    assert runpy.run_path(base.__file__)["Callback"] is lightning.pytorch.Callback


CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 1
  logger: false
  enable_progress_bar: false
  callbacks:
    - class_path: fulgurite.GPUAugmentation
      init_args:
        key: image
        boxes: "targets.0"
        masks: [mask]
        stages: [train, validate]
        augment:
          class_path: fulgurite.Augment
          init_args: {flip: 1, size: [9, 13], mean: [0.5, 0.5, 0.5], std: 0.5}
"""


def test_is_built_from_lightning_cli_yaml(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    from lightning.pytorch.cli import LightningCLI

    (tmp_path / "run.yaml").write_text(CONFIG)
    monkeypatch.setattr(sys, "argv", ["main.py", "--config", "run.yaml"])
    cli = LightningCLI(Recorder, run=False, seed_everything_default=False)
    images = make_images()
    batch = {"image": images, "targets": [torch.tensor([[1.0, 2, 5, 7]] * 3)], "mask": images[:, 0]}
    cli.trainer.fit(cli.model, repeat(batch, 1))
    expected = {
        "image": images.flip(-1) / 127.5 - 1,
        "targets": [torch.tensor([[8.0, 2, 12, 7]] * 3)],
        "mask": images[:, 0].flip(-1),
    }
    assert_close(cli.model.seen["train"], [expected])
    assert "fulgurite.GPUAugmentation" in (tmp_path / "config.yaml").read_text()
