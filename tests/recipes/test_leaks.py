"""No ``val/`` figure counts what was trained on, in any command."""

import json
import shutil

import pytest
import torch

from fulgurite.recipes.cli import main

from .running import TINY, checkpoint, metrics, train, write_faces

CLASSIFY = (*(each for each in TINY if each != "recipe=face"), "recipe=classify", "trainer.max_steps=2")
SHORT = "trainer.max_steps=2"


def run(folder, *arguments):
    assert main([*map(str, arguments), f"output_dir={folder}"]) == 0
    return folder


def evaluate(source, folder, *overrides):
    return run(folder, "eval", f"checkpoint={source}", "trainer=cpu", "logger=csv", *overrides)


def held_out(folder):
    return set(json.loads((folder / "split.json").read_text())["identities"])


def without_record(folder):
    """Make the run's checkpoints those of a release that kept none."""
    for name in ("best", "last"):
        content = checkpoint(folder, name)
        del content["fulgurite"]["trained_on"], content["fulgurite"]["validation"]
        torch.save(content, folder / "checkpoints" / f"{name}.ckpt")
    return folder


@pytest.fixture(autouse=True)
def _without_drawing(monkeypatch):
    monkeypatch.setattr("fulgurite.recipes.tracking.run_logger.RunLogger.show", lambda *_: None)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_classifier_is_measured_on_its_hold_out_after_its_set_moved_and_grew(has_record, cwd):
    root = write_faces(cwd / "set", people=4, photos=9)
    first = run(cwd / "run", "train", *CLASSIFY, f"data.root={root}")
    source = shutil.copy(first / "checkpoints/last.ckpt", cwd) if has_record else without_record(first)
    moved = root.rename(cwd / "moved")
    shutil.copy(write_faces(cwd / "new", people=1) / "person0/0.png", moved / "person0/new.png")
    assert metrics(evaluate(source, cwd / "eval", f"data.root={moved}"), "val/") == metrics(first, "val/")


def test_a_training_set_figure_says_so_and_stands_beside_chance(cwd, capsys):
    root = write_faces(cwd / "set", people=4, photos=9)
    first = run(cwd / "run", "train", *CLASSIFY, f"data.root={root}")
    both = evaluate(first, cwd / "both", f"data.val_root={root}")
    assert metrics(both, "val/") == metrics(first, "val/") and "train_set/accuracy" in metrics(both)
    assert metrics(both)["chance/accuracy"] == 0.25
    assert "24 of 36 images are trained on" in capsys.readouterr().out
    same = run(cwd / "same", "train", *CLASSIFY, f"data.root={root}", f"data.val_root={root}")
    assert not metrics(same, "val/") and "train_set/accuracy" in metrics(same)
    assert (same / "checkpoints/best.ckpt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("through", ["checkpoint", "no record", "export"])
def test_fine_tuning_holds_out_only_people_whom_no_earlier_run_trained_on(through, cwd):
    faces = write_faces(cwd / "faces")
    source = first = train(faces, cwd / "first", SHORT)
    if through == "no record":
        without_record(first)
    if through == "export":
        source = run(cwd / "export", "export", f"checkpoint={first}", "measure=false") / "backbone.pt"
    other = train(write_faces(cwd / "others", people=9), cwd / "other", SHORT, f"weights={source}")
    third = train(faces, cwd / "third", SHORT, f"weights={other}", "seed=5")
    assert len(held_out(third)) >= 2 and held_out(third) <= held_out(first)


def test_fine_tuning_on_people_who_are_all_known_trains_on_all_and_has_no_validation_figure(cwd):
    faces = write_faces(cwd / "faces")
    first = train(faces, cwd / "first", SHORT, "data.holdout=0")
    second = train(faces, cwd / "second", SHORT, f"weights={first}")
    assert not metrics(second, "val/") and "train_set/accuracy" in metrics(second)
    assert len(checkpoint(second)["fulgurite"]["class_names"]) == 12


def test_the_people_of_a_pair_list_are_not_trained_on_or_not_counted(cwd, capsys):
    faces, pairs = write_faces(cwd / "faces"), cwd / "pairs.txt"

    def write_pairs(people):
        rows = (f"person{a}/0.png person{b}/1.png {a == b:d}\n" for a in people for b in people)
        pairs.write_text("".join(rows))
        return f"data.pairs={pairs}"

    first = train(faces, cwd / "first", SHORT, write_pairs([0, 1, 2]))
    assert checkpoint(first)["fulgurite"]["class_names"] == sorted(f"person{n}" for n in range(3, 12))
    assert metrics(first)["chance/accuracy"] == pytest.approx(6 / 9)
    mixed = evaluate(first, cwd / "mixed", write_pairs([0, 1, 2, 3]))
    assert metrics(mixed)["val/accuracy"] == metrics(first)["val/accuracy"]
    assert "Of the 16 pairs, 9 are among the other people" in capsys.readouterr().out
    trained = evaluate(first, cwd / "trained", write_pairs([3, 4, 5]))
    assert not metrics(trained, "val/") and "train_set/accuracy" in metrics(trained)


def test_a_bin_keeps_its_pairs_and_its_people_leave_training(cwd):
    faces = write_faces(cwd / "faces")
    for person in range(3):
        shutil.copytree(faces / f"person{person}", cwd / "three" / f"p{person}")
    size = "data.image_size=[13,11]"
    packed = run(cwd / "packed", "pack", f"data.root={faces}", size)
    other = write_faces(cwd / "others", people=4)
    three = (
        run(cwd / "bin", "pack", f"data.root={other}", f"data.val_root={cwd / 'three'}", size) / "three.bin"
    )
    first = train(packed, cwd / "first", SHORT, "data.holdout=0", f"data.bins={three}")
    assert len(checkpoint(first)["fulgurite"]["class_names"]) == 9 and "val/three/accuracy" in metrics(first)
    whole = train(packed, cwd / "whole", SHORT, "data.holdout=0")
    figures = metrics(evaluate(whole, cwd / "eval", f"data.bins={three}"))
    assert "train_set/three/accuracy" in figures and "val/accuracy" not in figures


def test_queries_that_were_trained_on_are_scored_apart(cwd):
    faces = write_faces(cwd / "faces")
    first = train(faces, cwd / "first", SHORT)
    figures = metrics(evaluate(first, cwd / "eval", f"data.query={faces}", f"data.gallery={faces}"))
    assert {"val/map", "train_set/map", "chance/map"} <= set(figures)


@pytest.mark.slow
@pytest.mark.parametrize("has_record", [True, False])
def test_best_is_chosen_afresh_on_another_validation_set_and_the_old_one_is_kept(has_record, cwd):
    faces, val = write_faces(cwd / "faces"), write_faces(cwd / "val", people=5, prefix="other")
    first = train(faces, cwd / "run", SHORT, f"data.val_root={val}", "trainer.num_sanity_val_steps=-1")
    best = checkpoint(first if has_record else without_record(first), "best")
    best["fulgurite"]["best"] = 2.0
    torch.save(best, first / "checkpoints/best.ckpt")
    if has_record:
        assert main(["train", f"resume={first}", "trainer.max_steps=3"]) == 0
        assert checkpoint(first, "best")["global_step"] == 2 and metrics(first, "untrained/")
        shutil.rmtree(val / "other0")
    assert main(["train", f"resume={first}", "trainer.max_steps=4"]) == 0
    assert [checkpoint(first, name)["global_step"] for name in ("best", "best-step2")] == [4, 2]
    assert not (has_record and metrics(first, "untrained/"))  # it was measured on the old set


def test_people_who_are_searched_for_inside_the_root_are_not_trained_on(cwd):
    faces = write_faces(cwd / "faces")
    for name, photos in (("query", [0]), ("gallery", [1, 2])):
        lines = (f"faces/person{person}/{photo}.png {person}\n" for person in range(3) for photo in photos)
        (cwd / f"{name}.txt").write_text("".join(lines))
    first = train(
        faces, cwd / "run", SHORT, "data.holdout=0", "data.query=query.txt", "data.gallery=gallery.txt"
    )
    assert len(checkpoint(first)["fulgurite"]["class_names"]) == 9 and "val/map" in metrics(first)
