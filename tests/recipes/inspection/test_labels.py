import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite.recipes.cli import main
from fulgurite.recipes.data.images.sizes import ImageSizes
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.data.sources.outputs import is_our_output
from fulgurite.recipes.inspection import label_report, labels
from fulgurite.recipes.inspection.dataset_report import DatasetReport
from fulgurite.recipes.inspection.label_report import FILES, LabelCheck
from fulgurite.recipes.inspection.labels import Identities

from ..running import contents, refusal, write_faces


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def photos_of(people, shared=0):
    """With a ``shared`` part, all cosines crowd together."""
    rng = np.random.default_rng(0)
    return unit(rng.normal(size=(99, 128))[people] + 0.7 * rng.normal(size=(len(people), 128)) + shared)


@pytest.mark.parametrize("shared", [0, 5])
def test_a_swap_a_stranger_and_a_split_are_found_and_nothing_else(shared):
    given = np.repeat(np.arange(21), [6] * 20 + [1])
    people = given.copy()
    people[3], people[40], people[given == 19] = 9, 77, 4
    identities = Identities(photos_of(people, shared), given)
    suspects, twins = identities.suspects(), identities.twins()
    assert suspects.photos[suspects.likely].tolist() == [3, 40] and suspects.rivals[0] == 9
    assert 120 not in suspects.photos
    assert twins.pairs[twins.likely].tolist() == [[4, 19]]
    assert identities.typical(0, 9)[-1] == 3 and 3 not in identities.typical(0, 9, without=3)


def test_of_a_large_set_only_the_lowest_photos_are_searched_and_no_likely_one_is_lost(monkeypatch):
    given = np.repeat(np.arange(20), 6)
    people = given.copy()
    people[[3, 40, 77]] = 9, 77, 1
    identities = Identities(photos_of(people), given)
    whole = identities.suspects()
    for searched, ranked in ((10, 10), (1, 3)):
        monkeypatch.setattr(labels, "_SEARCHED", searched)
        suspects = identities.suspects()
        assert len(suspects.photos) == ranked
        assert suspects.photos[suspects.likely].tolist() == whole.photos[:3].tolist()
        assert suspects.rivals[:3].tolist() == whole.rivals[:3].tolist()


def test_blocks_give_what_the_whole_matrix_does(monkeypatch):
    monkeypatch.setattr(labels, "_ROWS", 7)
    monkeypatch.setattr(labels, "_COLUMNS", 5)
    given = np.arange(48) % 16
    rows = photos_of(given)
    sums, identities = np.eye(16)[given].T @ rows, Identities(rows, given)
    suspects, twins = identities.suspects(), identities.twins()
    scores = (rows @ unit(sums).T - 9 * np.eye(16)[given])[suspects.photos]
    assert suspects.rivals.tolist() == scores.argmax(1).tolist()
    assert suspects.own == pytest.approx((unit(sums[given] - rows) * rows).sum(1)[suspects.photos], abs=1e-5)
    nearest = (unit(sums) @ unit(sums).T - 9 * np.eye(16)).argsort(1)[:, -5:]
    pairs = {tuple(sorted((one, other))) for one in range(16) for other in nearest[one]}
    assert sorted(map(tuple, twins.pairs.tolist())) == sorted(pairs)


@pytest.mark.parametrize("given", [[0, 1], [0, 0, 1], [0, 1, 2], [0, 0, 1, 1]])
@pytest.mark.parametrize("collapsed", [False, True])
def test_tiny_sets_and_a_blind_model_accuse_nobody(given, collapsed):
    rows = photos_of(given)
    identities = Identities(rows[[0] * len(given)] if collapsed else rows, np.array(given))
    for found in (identities.suspects(), identities.twins()):
        assert not found.likely.any() and all(torch.isfinite(column).all() for column in found)


def compare(monkeypatch, *folders):
    """With the pixels as embeddings."""
    monkeypatch.setattr(label_report, "captioned_sheet", lambda *_, **__: Image.new("RGB", (1, 1)))
    report, sizes = DatasetReport(0), ImageSizes((13, 11), (13, 11), "stretch")
    check = LabelCheck([find_images(folder) for folder in folders], sizes)
    check.add_to(report, lambda pixels, _: unit(pixels.reshape(len(pixels), -1) - 127.0), batch_size=7)
    return report


def likely_rows(report, name):
    return [row for row in csv.DictReader(report.files[name].decode().splitlines()) if row["likely"] == "yes"]


def test_the_tables_name_the_right_files_across_splits_and_unreadable_images(tmp_path, monkeypatch):
    train, val = write_faces(tmp_path / "train", people=8), tmp_path / "val"
    (train / "broken").mkdir()
    (train / "broken/0.png").write_text("no picture")
    for old, new in [("1/0", "=1+1/0"), ("1/1", "=1+1/1"), ("2/0", "person3/stray"), ("4/0", "person4/0")]:
        (val / new).parent.mkdir(parents=True, exist_ok=True)
        (train / f"person{old}.png").rename(val / f"{new}.png")
    report = compare(monkeypatch, train, val)
    (wrong,), (twins,) = likely_rows(report, "wrong_labels.csv"), likely_rows(report, "same_identity.csv")
    assert wrong["file"] == str(val / "person3/stray.png")
    assert (wrong["label"], wrong["nearest_label"]) == ("person3", "person2")
    assert [twins[key] for key in ("label", "other_label", "images")] == ["person1", "'=1+1", "3"]
    assert report.metrics == {"likely_wrong_labels": 1, "likely_same_identity": 1}
    assert len(report.problems) == 2 and not report.notes


def test_one_identity_cannot_be_compared(tmp_path, monkeypatch):
    report = compare(monkeypatch, write_faces(tmp_path, people=1))
    assert "two or more identities" in report.fatal[0] and not report.files


@pytest.mark.slow
def test_the_command_replaces_only_its_own_files(trained, faces, cwd, capsys):
    line, out = ["check", f"checkpoint={trained}", "output_dir=out"], cwd / "out"
    assert main([line[0], "recipe=face", f"data.root={faces}", line[2]]) == 0
    (out / FILES[0]).write_text("mine")
    before = contents(out)
    assert "would overwrite" in refusal(capsys, *line) and contents(out) == before
    (out / FILES[0]).unlink()
    assert main(line) == 0 and "trained on these labels" in capsys.readouterr().out
    assert main([*line, f"data.root={write_faces(cwd / 'singles', people=3, photos=1)}"]) == 0
    record = json.loads((out / "dataset.json").read_bytes())
    assert (record["images"], record["likely_wrong_labels"], record["files"]) == (3, 0, sorted(FILES))
    assert Image.open(out / "same_identity.png").width > 1000 and is_our_output(out)
    assert "needs data.root" in refusal(capsys, *line, "data.root=null")
