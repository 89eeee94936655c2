"""What release 0.1.0 stored gives the numbers that it gave then. write.py made the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fulgurite
from fulgurite.recipes.config.planning import plan

from ..callbacks.recorder import WIDTH, fit, make_images
from . import programs

FILES = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((FILES / "expected.json").read_text())
RENAMED = {"val/corloc": "train_set/corloc"}
REDEFINED = {"val/threshold", "val/tag_f1", "val/tag_accuracy"}  # CHANGELOG.md says how


def assert_same(actual, expected):
    """Nested lists and dicts, with floats as close as two processors leave them."""
    if isinstance(expected, dict):
        for key in expected.keys() - REDEFINED:  # a later release may report more
            assert_same(actual[RENAMED.get(key, key)], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str):
        assert actual == expected
    else:
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("use", [programs.evaluate, programs.predict, programs.resume])
@pytest.mark.parametrize("name", programs.RUNS)
def test_a_run_folder_gives_the_same_numbers(name, use, tmp_path):
    shutil.unpack_archive(FILES / f"{name}.zip", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())[use.__name__]
    assert expected
    assert_same(use(tmp_path), expected)


def test_a_detector_keeps_selective_search_and_gets_no_student_whatever_its_backbone(tmp_path):
    shutil.unpack_archive(FILES / "wsddn.zip", tmp_path)
    config = plan("train", [f"resume={tmp_path / 'run'}"]).config
    assert (config["propose"]["method"], config["student"]["share"]) == ("selective_search", 0)
    assert not config["cscm"]["foreground"] and not config["refinement"]["objectness"]


def test_resuming_keeps_the_best_checkpoint(tmp_path):
    shutil.unpack_archive(FILES / "face_format_2.zip", tmp_path)
    checkpoints = tmp_path / "run" / "checkpoints"
    best = (checkpoints / "best.ckpt").read_bytes()
    programs.resume(tmp_path)
    assert best in [path.read_bytes() for path in checkpoints.glob("best*.ckpt")]


@pytest.mark.parametrize("version", [1, 2])
def test_both_checkpoint_formats_are_among_the_runs(version, tmp_path):
    shutil.unpack_archive(FILES / f"face_format_{version}.zip", tmp_path)
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["fulgurite"]["format"] == version


@pytest.mark.parametrize("name", EXPECTED["modules"])
def test_a_pickled_module_gives_the_same_outputs(name):
    module = torch.load(FILES / "modules" / f"{name}.pt", weights_only=False)
    assert repr(module).startswith(type(module).__name__)
    module.load_state_dict(module.state_dict())
    assert_same(programs.call_module(module), EXPECTED["modules"][name])


@pytest.mark.parametrize("optimizer_class", [fulgurite.CenterSGD, torch.optim.SGD])
@pytest.mark.parametrize("name", ["arcface", "under_center_sgd", "sharded", "adaface"])
def test_a_pickled_head_trains_on(name, optimizer_class):
    head = torch.load(FILES / "modules" / f"{name}.pt", weights_only=False).train()
    optimizer = optimizer_class(
        head if optimizer_class is fulgurite.CenterSGD else head.parameters(), lr=1e-6
    )
    batch = programs.wave(4, 6), torch.tensor([0, 4, 2, 2])
    before = head.eval()(*batch)
    head.train()(*batch).backward()
    optimizer.step()
    assert head.eval()(*batch) < before


def test_a_pickled_callback_moves_its_images_and_boxes():
    callback, images = torch.load(FILES / "callback.pt", weights_only=False), make_images()
    (seen,) = fit(callback, {"image": images, "regions": torch.tensor([[1.0, 2, 4, 7]] * 3)}, times=1)
    torch.testing.assert_close(seen["image"], images.flip(3) / 255)
    assert seen["regions"].tolist() == [[WIDTH - 4, 2, WIDTH - 1, 7]] * 3
    assert callback.stages == ("train", "validate")


def test_a_users_checkpoint_resumes_with_its_draws_margin_and_momentum():
    trainer = programs.fit(epochs=3, seed=2, ckpt_path=FILES / "lightning.ckpt")
    assert_same(trainer.lightning_module.losses, EXPECTED["lightning"])
