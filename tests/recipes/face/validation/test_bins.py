import os
import pickle
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.data.sources.recordio import write_records
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.commands.thresholds import score_pair_sets
from fulgurite.recipes.face.validation.bins import read_bin, write_bin

from ...running import TINY, checkpoint, metrics, refusal, train, write_faces
from .plain import SIZE, embedder, evaluate, photo, png, unit, write_pairs

pytestmark = pytest.mark.usefixtures("cwd")
IMAGES = [b"\xff\xd8\xff one", b"\xff\xd8\xff two", b"\xff\xd8\xff one", b"\x89"]
UNASKED = ("data.holdout=null", "trainer.max_steps=2")


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def ten_folds(distances, same):
    thresholds, scores = np.arange(0, 4, 0.01), []
    for rest, fold in KFold(10).split(distances):
        best = np.argmax([np.mean((distances[rest] < t) == same[rest]) for t in thresholds])
        scores.append(np.mean((distances[fold] < thresholds[best]) == same[fold]))
    return np.mean(scores), np.std(scores)


def contents(file):
    found = read_bin(file)
    return [found.images.encoded(index) for index in found.pairs.flat], found.same.tolist()


@pytest.fixture
def records(cwd):
    rng = np.random.default_rng(0)
    write_records(cwd / "records", ((n // 3, png(photo(n // 3, rng))) for n in range(24)), SIZE)
    return cwd / "records"


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("shape", [None, (-1,), (-1, 1)])
def test_images_are_bytes_or_arrays(shape, protocol, cwd):
    images = [np.frombuffer(image, np.uint8).reshape(shape) for image in IMAGES] if shape else IMAGES
    flags = np.array([True, False]) if shape else [1, np.False_]
    (cwd / "a.bin").write_bytes(pickle.dumps((images, flags), protocol))
    assert contents(cwd / "a.bin") == (IMAGES, [True, False])
    assert len(read_bin(cwd / "a.bin").images) == 3


def test_python_2_and_our_own(cwd):
    strings = b"".join(b"T" + struct.pack("<i", len(image)) + image for image in IMAGES)
    (cwd / "old.bin").write_bytes(b"\x80\x02](" + strings + b"e](\x88\x89e\x86.")
    write_bin(cwd / "new.bin", IMAGES, [True, False])
    assert contents(cwd / "old.bin") == contents(cwd / "new.bin") == (IMAGES, [True, False])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pickle.dumps(([Runs()], [])), r"asks for '(posix|nt)\.mkdir'"),
        (pickle.dumps((IMAGES[:3], [True, False])), "3 images and 2 flags"),
        (pickle.dumps((IMAGES, [True, 2])), "pair 2: its flag"),
        (pickle.dumps(([b"", np.zeros((2, 3, 3), np.uint8)], [True])), "pair 1: a uint8 array"),
        (pickle.dumps((IMAGES, [True, False]))[:-9], "cut short"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**50) + b"abc", "cut short"),
        (b"PK\x03\x04", "not a verification set"),
        (b"", "not a verification set"),
    ],
)
def test_what_is_no_set_is_refused_by_name(content, words, cwd):
    (cwd / "a.bin").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.bin.*{words}"):
        read_bin(cwd / "a.bin")
    assert not (cwd / "ran").exists()


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=9), st.sampled_from([2, 4]))
def test_damage_gives_a_set_or_a_refusal(tmp_path_factory, place, noise, protocol):
    data = bytearray(pickle.dumps(([np.frombuffer(i, np.uint8) for i in IMAGES], [True, False]), protocol))
    data[place % len(data) : place % len(data) + len(noise)] = noise
    (file := tmp_path_factory.getbasetemp() / "damaged").write_bytes(data)
    try:
        images, same = contents(file)
    except UserError as error:
        assert str(file) in str(error)
    else:
        assert len(images) == 2 * len(same)


@pytest.mark.parametrize(("mirror", "cache"), [(True, 1), (False, 0)])
def test_the_accuracy_is_the_protocols(mirror, cache, trained, cwd):
    images, same = write_pairs(cwd / "lfw.bin")
    found = evaluate(trained, cwd / "out", "data.bins=lfw.bin", f"mirror={mirror}", f"data.cache_gib={cache}")
    vectors = np.array(list(map(unit, map(embedder(trained, mirror), images))))
    distances, same = ((vectors[::2] - vectors[1::2]) ** 2).sum(1), np.array(same)
    assert (found["val/lfw/accuracy"], found["val/lfw/accuracy_std"]) == pytest.approx(
        ten_folds(distances, same)
    )
    passing = np.sort(distances[~same])[(~same).sum() // 10]
    assert found["val/lfw/threshold_at_far_1e-1"] == pytest.approx(1 - passing / 2, abs=1e-5)
    assert found["val/threshold"] == found["val/lfw/threshold"]


@pytest.mark.slow
def test_records_train_whole_and_each_file_beside_them_is_reported(records, cwd, capsys):
    write_pairs(records / "lfw.bin")
    write_pairs(records / "cfp_fp.BIN", 21, seed=1)
    strays = {"pytorch_model": b"PK\x03\x04", "notes": b"come back", "other": pickle.dumps(Runs())}
    for name, content in strays.items():
        (records / f"{name}.bin").write_bytes(content)
    run = train(records, cwd / "run", *UNASKED)
    found = metrics(run, "val/")
    assert found["val/accuracy"] == pytest.approx(
        (found["val/lfw/accuracy"] + found["val/cfp_fp/accuracy"]) / 2
    )
    about = checkpoint(run, "best")["fulgurite"]
    assert (len(about["class_names"]), about["best"]) == (8, found["val/accuracy"])
    assert "other.bin asks for" in capsys.readouterr().out
    assert not (run / "split.json").exists() and not (cwd / "ran").exists()

    (records / "train.rec").write_bytes(b"never opened")
    assert evaluate(run, cwd / "again") == found
    chosen = evaluate(run, cwd / "chosen", "data.bins=[records/lfw.bin, records/cfp_fp.BIN]")
    assert chosen == evaluate(run, cwd / "folder", "data.bins=records") == found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "overrides", "classes", "reported"),
    [
        ("faces", ["data.holdout=null"], 10, True),
        ("faces", ["data.holdout=null", "data.bins=faces"], 12, True),
        ("faces", ["data.holdout=0.33"], 8, True),
        ("faces", ["data.holdout=null", "data.bins=[]"], 10, False),
        (".", ["data.holdout=null"], 10, True),
        (".", ["data.holdout=0"], 12, True),
    ],
)
def test_when_identities_are_held_out(place, overrides, classes, reported, cwd):
    faces = write_faces(cwd / "faces")
    write_pairs(cwd / place / "lfw.bin")
    run = train(faces, cwd / "run", "trainer.max_steps=1", *overrides)
    found = metrics(run, "val/")
    assert len(checkpoint(run)["fulgurite"]["class_names"]) == classes
    assert ("val/lfw/accuracy" in found, "val/all_pairs_tar_at_far_1e-1" in found) == (reported, classes < 12)
    assert evaluate(run, cwd / "again") == found


def test_records_alone_are_held_out_from(records, cwd):
    run = train(records, cwd / "run", *UNASKED)
    assert evaluate(run, cwd / "again") == metrics(run, "val/") != {}
    (run / "split.json").unlink()
    assert evaluate(run, cwd / "without") == metrics(run, "val/")  # the checkpoint knows them by content


def test_a_run_may_do_without_validation(faces, cwd, capsys):
    run = train(faces, cwd / "run", "data.holdout=0", "trainer.max_steps=2")
    assert (len(checkpoint(run)["fulgurite"]["class_names"]), metrics(run, "val/")) == (12, {})
    assert main(["train", f"resume={run}", "trainer.max_steps=3"]) == 0
    assert checkpoint(run)["global_step"] == 3
    assert "Give data.bins" in refusal(capsys, "eval", f"checkpoint={run}")
    assert "Give data.bins" in refusal(capsys, "export", f"checkpoint={run}", "measure=true")


@pytest.mark.slow
def test_files_go_by_their_names_and_scores_do_not_outlive_them(records, cwd, capsys):
    for name in ("lfw", "cfp_fp", "agedb"):
        write_pairs(records / f"{name}.bin")
    run = train(records, cwd / "run", *UNASKED, "data.bins=[lfw,agedb.bin]")
    assert {name.split("/")[1] for name in metrics(run, "val/") if name.count("/") == 2} == {"lfw", "agedb"}
    assert main(["train", f"resume={run}", "trainer.max_steps=3", "data.bins=[]", "data.holdout=0"]) == 0
    assert metrics(run, "val/") == {}

    assert "write data.bins=" in refusal(capsys, "eval", f"checkpoint={run}", "data.pairs=records/lfw.bin")
    os.truncate(records / "lfw.bin", 0)
    assert main(["check", "recipe=face", f"data.root={records}", "output_dir=checked"]) == 0
    assert "lfw.bin, which is empty" in (cwd / "checked" / "dataset.json").read_text()


def test_mistakes_stop_a_run_before_it_starts(records, cwd, capsys):
    line = ["train", *TINY, f"data.root={records}"]
    for path in (cwd / "lfw.bin", records / "lfw.bin"):
        write_pairs(path)
    assert "both be reported as lfw" in refusal(capsys, *line, "data.bins=[lfw.bin,records]")
    assert "data.bins=[a.bin,b.bin]" in refusal(capsys, *line, "data.bins=lfw.bin,cfp.bin")
    os.truncate(records / "lfw.bin", 5000)
    assert "lfw.bin is cut short" in refusal(capsys, *line)
    (records / "lfw.bin").write_bytes(pickle.dumps(Runs()))
    assert "mkdir" in refusal(capsys, *line, "data.bins=records/lfw.bin")
    assert "holds no verification" in refusal(capsys, *line, "data.bins=records")


def test_pairs_of_an_unreadable_image_are_dropped(trained, cwd, capsys):
    images, same = write_pairs(cwd / "a.bin", 60)
    encoded = list(map(png, images))
    write_bin(cwd / "a.bin", encoded[:4] + encoded[6:], same[:2] + same[3:])
    write_bin(cwd / "b.bin", [*encoded[:5], b"junk", *encoded[6:]], same)
    found = evaluate(trained, cwd / "out", "data.bins=.", "data.cache_gib=0")
    assert "b.bin, pair 3, second image" in capsys.readouterr().out
    for name in ("accuracy", "threshold_at_far_1e-1"):
        assert found[f"val/b/{name}"] == pytest.approx(found[f"val/a/{name}"])


def test_any_function_is_measured_without_a_trainer(trained, cwd):
    images, same = write_pairs(cwd / "lfw.bin")

    def measured(*overrides):
        return list(
            score_pair_sets(planning.plan("eval", overrides), lambda batch: batch[:, 0, :, 2].float())
        )

    ((name, cosines, flags),) = measured(f"checkpoint='{trained}'", "data.bins=lfw.bin")
    vectors = np.array([unit(image[:, 2, 0].astype(float)) for image in images])
    assert (name, flags.tolist()) == ("lfw", same)
    assert cosines.tolist() == pytest.approx((vectors[::2] * vectors[1::2]).sum(1), abs=1e-6)
    assert [(each.name, len(each.same)) for each in measured(f"checkpoint='{trained}'")] == [
        ("validation", 80)
    ]
    torch.save({"weight": torch.zeros(1)}, "backbone.pt")
    assert measured("checkpoint=backbone.pt", "backbone=small") == []


def test_bare_weights_need_only_the_file(trained, cwd):
    write_pairs(cwd / "lfw.bin")
    weights = checkpoint(trained)["state_dict"]
    torch.save({key[9:]: weights[key] for key in weights if key.startswith("backbone.")}, "backbone.pt")
    model = [key for key in TINY if key.startswith(("backbone", "data.image_size"))]
    bare = evaluate("backbone.pt", cwd / "bare", "data.bins=lfw.bin", *model)
    assert bare == pytest.approx(evaluate(trained, cwd / "run", "data.bins=lfw.bin"), abs=1e-5)
