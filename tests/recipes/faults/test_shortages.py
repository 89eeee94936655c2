import errno
import os
from pathlib import Path

import pytest
import torch

from fulgurite.recipes.cli import main

from ..running import checkpoint, refusal
from .jobs import RECIPES, assert_same_run, job, printed_command


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_full_disk_leaves_the_previous_checkpoint_whole(recipe, line, unbroken, folder):
    room = (unbroken(recipe) / "checkpoints" / "last.ckpt").stat().st_size // 2
    room //= 4 if recipe == "wsddn" else 1  # its checkpoints grow once the student has moments
    status, output = job(line(recipe, folder, "checkpoint_minutes=0"), at="batch", n=2, do=f"limit {room}")
    assert status == 1 and f"error: Cannot write {folder / 'checkpoints' / 'last.ckpt'}: " in output
    assert [file.name for file in (folder / "checkpoints").iterdir()] == ["last.ckpt"]
    assert checkpoint(folder)["global_step"] == 1
    assert main(printed_command(output)) == 0
    assert_same_run(folder, unbroken(recipe))


@pytest.mark.slow
def test_a_full_disk_in_the_middle_of_a_row(line, unbroken, folder):
    room = len(b"".join((unbroken("face") / "metrics.csv").read_bytes().splitlines(True)[:10])) + 40
    status, output = job(line("face", folder), at="batch", n=6, do=f"limit {room}")
    assert status == 1 and f"error: Cannot write {folder / 'metrics.csv'}: " in output
    assert main(printed_command(output)) == 0
    assert_same_run(folder, unbroken("face"))


@pytest.mark.parametrize("name", ["split.json", "augmented.png", "metrics.json"])
def test_a_full_disk_names_any_other_file(name, line, folder, monkeypatch, capsys):
    def replace(partial, path, replace=Path.replace):
        if path.name == name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", replace)
    assert f"{name}: No space left on device.\nFree some space" in refusal(capsys, *line("face", folder))
    assert not list(folder.rglob("*.partial"))


def on_the_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity")


def on_the_host(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "eval", "predict"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_out_of_memory_names_the_settings_to_lower(
    recipe, command, line, unbroken, folder, monkeypatch, capsys
):
    run, arguments = unbroken(recipe), line(recipe, folder)
    if command != "train":
        arguments = [command, f"checkpoint={run}", "trainer=cpu", "logger=csv"]
    if command == "predict":
        root = Path(checkpoint(run)["fulgurite"]["settings"]["values"]["data.root"])
        arguments.append(f"input={min(root.rglob('*.[pj][np]g'))}")
    is_on_host = command == dict(zip(RECIPES, ("eval", "predict", "train"), strict=True))[recipe]
    monkeypatch.setattr(torch.nn.Conv2d, "forward", on_the_host if is_on_host else on_the_gpu)
    message = refusal(capsys, *arguments)
    assert ("machine is out of memory" if is_on_host else "GPU is out of memory: 2.00 GiB") in message
    assert "Lower data.batch_size (now " in message
    assert ("data.num_workers" in message) == is_on_host
    assert ("data.max_proposals" in message) == (recipe == "wsddn")
    assert ("accumulate_grad_batches" in message) == (command == "train")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["face", "wsddn"])  # classify has face's loader
def test_a_worker_killed_by_the_system_is_explained(recipe, line, folder):
    overrides = ("data.num_workers=1", "data.cache_gib=0", "trainer.num_sanity_val_steps=0")
    status, output = job(line(recipe, folder, *overrides), at="batch", n=2, do="kill worker")
    assert status == 1 and "A decoding process was killed" in output and "data.num_workers (now 1)" in output


def test_a_bug_keeps_its_traceback(line, folder, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent"):
        main(line("face", folder))
