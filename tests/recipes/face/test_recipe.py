import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite.recipes.backbones import SmallConvNet
from fulgurite.recipes.cli import main

from ..running import checkpoint, history, metrics, train, write_faces

pytestmark = pytest.mark.usefixtures("cwd")


def evaluate(source, *overrides):
    return main(["eval", f"checkpoint={source}", "trainer=cpu", "logger=csv", *overrides])


@pytest.mark.slow
def test_the_built_in_set_is_learned(cwd, capsys):
    quick = ["trainer.max_epochs=2", "schedule.warmup_epochs=0.2", "backbone.width=16"]
    assert main(["train", "recipe=face", "logger=csv", *quick]) == 0
    (run,) = cwd.glob("outputs/face-*")
    before, after = metrics(run)["untrained/accuracy"], metrics(run)["val/accuracy"]
    assert before < 0.7 and after > 0.8  # 0.86 to 0.88 over seeds on a CPU; a GPU draws and rounds otherwise
    assert f"{before:.4f} before training, {after:.4f} after" in capsys.readouterr().out


def test_a_warning_is_shown_once_and_nothing_else_is(faces, cwd, capsys):
    train(faces, cwd / "run", "margin.m1=4", "trainer.max_steps=2")
    printed = "".join(capsys.readouterr())
    assert printed.count("warning: m1=4") == 1
    assert not any(noise in printed for noise in ("Tip", "available", "num_workers", ".py:"))


def test_eval_repeats_the_runs_metrics_in_a_folder_of_its_own(trained, cwd):
    assert evaluate(trained) == 0
    (folder,) = cwd.glob("outputs/face-eval-*")
    assert metrics(folder, "val/") == metrics(trained, "val/") != {}
    drawn = {path.stem for path in (folder / "pictures").iterdir()}
    assert drawn == {"roc", "scores", "false_matches", "misses"}
    assert not (trained / "pictures/misses.png").exists()


def test_eval_on_other_pairs_matches_a_plain_reference(trained, cwd):
    others = write_faces(cwd / "others", people=5, photos=3, prefix="other")
    pairs = [(f"other{a}/0.png", f"other{b}/1.png", int(a == b)) for a in range(5) for b in range(5)]
    (cwd / "list.txt").write_text("".join(f"{one} {other} {same}\n" for one, other, same in pairs))
    assert evaluate(trained, f"data.root={others}", "data.pairs=list.txt", "output_dir=out") == 0

    net = SmallConvNet(embedding_size=9, image_size=(13, 11), width=4).eval()
    weights = checkpoint(trained)["state_dict"]
    net.load_state_dict({name: weights[f"backbone.{name}"] for name in net.state_dict()})

    def embed(name):
        image = torch.tensor(np.asarray(Image.open(others / name))).permute(2, 0, 1)[None] / 127.5 - 1
        return net(image) + net(image.flip(3))

    different = sorted(torch.cosine_similarity(embed(a), embed(b)).item() for a, b, same in pairs if not same)
    assert metrics(cwd / "out")["val/threshold_at_far_1e-1"] == pytest.approx(different[-3], abs=1e-5)


def test_a_lone_checkpoint_is_evaluated_on_its_held_out_identities(trained, cwd, capsys):
    assert evaluate(shutil.copy(trained / "checkpoints" / "best.ckpt", cwd)) == 0
    assert "Holding out 4 identities, with 20 images" in capsys.readouterr().out


def test_eval_on_another_root_forgets_the_runs_validation_data(faces, cwd, capsys):
    run = train(faces, cwd / "run", f"data.val_root={write_faces(cwd / 'val', 3, 4, 'val')}")
    assert evaluate(run, f"data.root={write_faces(cwd / 'new', 5, 3, 'new')}") == 0
    assert "All pairs of 15 images" in capsys.readouterr().out


def test_unreadable_images_are_named_and_counted(cwd, capsys):
    faces = write_faces(cwd / "faces", people=21)
    (faces / "person3" / "2.png").write_bytes(b"not an image")
    run = train(faces, cwd / "run", "trainer.max_steps=2")
    printed = capsys.readouterr().out
    assert "person3/2.png" in printed and "Unreadable images skipped: 1" in printed
    assert metrics(run)["unreadable_images"] == 1


@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.fast_dev_run=true"],
        ["trainer.max_epochs=null", "trainer.max_steps=1", "trainer.log_every_n_steps=null"],
        ["trainer.limit_val_batches=1", "trainer.max_steps=1"],
    ],
)
def test_lightnings_debugging_switches_work(overrides, faces, cwd):
    assert list(history(train(faces, cwd / "run", *overrides), "train/loss")) == [1]


def test_other_validation_images_need_no_training_folder(trained, faces, cwd):
    content = checkpoint(trained)
    content["fulgurite"]["settings"]["values"]["data.root"] = str(cwd / "gone")
    torch.save(content, "moved.ckpt")
    others = write_faces(cwd / "others", people=5, prefix="stranger")
    assert evaluate("moved.ckpt", f"data.val_root={others}", "output_dir=out") == 0
    assert "val/accuracy" in metrics(cwd / "out")
