import shutil

import pytest
import torch

from ..running import checkpoint, contents, refusal
from .jobs import RECIPES, resume


def flip_a_bit_of_a_weight(file):
    weights = torch.load(file, weights_only=True)["state_dict"].values()
    stored = bytes(max(weights, key=torch.numel).untyped_storage())
    content = bytearray(file.read_bytes())
    content[content.index(stored) + len(stored) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_flipped_bit_is_refused_by_every_command(recipe, unbroken, folder, capsys):
    shutil.copytree(unbroken(recipe), folder)
    last = folder / "checkpoints" / "last.ckpt"
    flip_a_bit_of_a_weight(last)
    before = contents(folder)
    for command in ("train resume", "eval checkpoint", "predict input=. checkpoint", "export checkpoint"):
        *words, key = command.split()
        message = refusal(capsys, *words, f"{key}={folder}")
        assert f"{last} is damaged" in message and str(last.with_name("best.ckpt")) in message
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("recipe", "other"),
    [("face", "recipe=wsddn"), ("classify", "recipe=face"), ("wsddn", "preset=classify_demo")],
)
def test_another_recipes_checkpoint_is_refused_by_name(recipe, other, unbroken, capsys):
    message = refusal(capsys, "train", f"resume={unbroken(recipe)}", other)
    assert f"last.ckpt was trained with recipe={recipe}, not " in message


def test_a_checkpoint_without_its_position_is_not_resumed(unbroken, cwd, capsys):
    torch.save(
        {key: value for key, value in checkpoint(unbroken("face")).items() if key != "loops"}, "a.ckpt"
    )
    assert "a.ckpt lacks" in refusal(capsys, "train", "resume=a.ckpt")


def test_a_damaged_best_is_replaced(unbroken, folder, capsys):
    shutil.copytree(unbroken("face"), folder)
    flip_a_bit_of_a_weight(folder / "checkpoints" / "best.ckpt")
    resume(folder, "trainer.max_epochs=3")
    assert "best.ckpt is damaged" in capsys.readouterr().out
    assert checkpoint(folder, "best")["global_step"] == 15


@pytest.mark.parametrize(("text", "words"), [("{", "start.json is damaged"), ('{"version": 2}', "Upgrade")])
def test_unusable_starting_settings_are_refused(text, words, cwd, capsys):
    (cwd / "start.json").write_text(text)
    assert words in refusal(capsys, "train", f"resume={cwd}")
