"""``enroll``, ``identify`` and ``Gallery``, with stand-ins for the detector and the model."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite.recipes import Embedder, Gallery, UserError
from fulgurite.recipes.cli import main
from fulgurite.recipes.data.faces import yunet
from fulgurite.recipes.data.splits.digests import digest
from fulgurite.recipes.inference.network import Network

from .... import manual
from ...data.faces import stand_in
from ...data.faces.stand_in import photo, save
from ...running import refusal
from .test_index import random_rows

ANN, BOB, STRANGER = 20, 120, 220
BOBS_NAME = "=O'Neil, 007"
PARTY = photo((10, 20, 60, ANN), (100, 30, 50, BOB), (180, 80, 40, STRANGER), size=(240, 150))


def by_blue(_, pixels):
    angle = pixels[:, 7, 5, 2] / 100
    return np.pad(np.stack([np.cos(angle), np.sin(angle)], 1), [(0, 0), (0, 7)]).astype(np.float32)


@pytest.fixture
def gallery(trained, cwd, monkeypatch):
    """Ann is not the largest face of her second photo."""
    stand_in.install(monkeypatch, cwd / ".cache")
    monkeypatch.setattr(Network, "embed", by_blue)
    save(photo((50, 40, 60, ANN)), cwd / "people/Ann/1.png")
    save(photo((10, 40, 50, ANN), (80, 40, 60, STRANGER)), cwd / "people/Ann/2.png")
    save(photo((50, 40, 60, BOB)), cwd / "people" / BOBS_NAME / "1.png")
    save(PARTY, cwd / "photos/june/party.png")
    assert main(["enroll", f"checkpoint={trained}", "input=people", "gallery=g", "data.align=true"]) == 0
    return cwd / "g"


def store_threshold(monkeypatch, value):
    monkeypatch.setattr(
        Network, "stored_threshold", property(lambda _: value, lambda *_: None), raising=False
    )


def table(file):
    with file.open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_every_face_is_named_or_unknown_and_drawn(gallery, cwd):
    save(photo(), cwd / "photos/wall.png")
    (cwd / "photos/broken.jpg").write_bytes(b"no photo")
    for out in ("photos/out", "again"):  # the drawn photos are no input to the second
        assert main(["identify", "gallery=g", "input=photos", "threshold=0.9", f"output_dir={out}"]) == 0
    rows = table(cwd / "again/faces.csv")
    assert list(rows[0]) == ["file", "name", "score", "x1", "y1", "x2", "y2"]
    assert [row["name"] for row in rows] == ["Ann", f"'{BOBS_NAME}", "unknown"]
    assert {row["file"] for row in rows} == {"june/party.png"}
    numbers = np.array([list(row.values())[2:] for row in rows], float)
    np.testing.assert_allclose(numbers[:, 0], [1, 1, np.cos(1)], atol=0.02)
    np.testing.assert_allclose(numbers[1, 1:], [100, 30, 150, 80], atol=2)
    assert [row["file"] for row in table(cwd / "again/unreadable.csv")] == ["broken.jpg", "wall.png"]
    assert Image.open(cwd / "again/drawn/june/party.png.jpg").size == (320, 200)


def test_a_gallery_grows_by_what_is_new_and_loses_a_person(gallery, cwd, capsys):
    save(photo((50, 40, 60, STRANGER)), cwd / "people/Zoe\u0308/1.png")
    save(photo(), cwd / "people/Wall/1.png")
    assert main(["enroll", "input=people", "gallery=g"]) == 0
    said = capsys.readouterr().out
    assert "Enrolled 1 new face, of 'Zo\u00eb'." in said
    assert "Wall/1.png: no face" in said and "usable photo: 'Wall'" in said
    assert main(["enroll", "gallery=g", f"remove={BOBS_NAME}"]) == 0
    loaded = Gallery.load(gallery)
    assert (loaded.names, len(loaded)) == (["Ann", "Zo\u00eb"], 3)
    assert loaded(PARTY, threshold=0.9)["names"] == ["Ann", "unknown", "Zo\u00eb"]


def test_every_remove_counts(gallery):
    assert main(["enroll", "gallery=g", "remove=Ann ", f"remove={BOBS_NAME}"]) == 0
    assert Gallery.load(gallery).names == []


def test_a_renamed_folder_is_no_second_person(gallery, cwd, capsys):
    (cwd / "people/Ann").rename(cwd / "people/Ann Lee")
    assert main(["enroll", "gallery=g", "input=people"]) == 0
    assert "Ann Lee/1.png: it is enrolled as 'Ann'" in capsys.readouterr().out
    assert Gallery.load(gallery).names == [BOBS_NAME, "Ann"]
    assert main(["enroll", "gallery=g", "input=people", "remove=Ann"]) == 0
    assert Gallery.load(gallery)(PARTY, threshold=0.9)["names"][0] == "Ann Lee"
    with np.load(gallery) as arrays:
        assert arrays["digests"][-1] == digest((cwd / "people/Ann Lee/2.png").read_bytes())


def test_one_photo_serves_two_people_but_one_face_does_not(gallery, cwd, capsys):
    for name in ("Ann", BOBS_NAME):
        save(PARTY, cwd / "people" / name / "party.png")
    for name in ("Cy", "Di"):
        save(photo((10, 40, 50, 170), (80, 40, 60, STRANGER)), cwd / "people" / name / "both.png")
    assert main(["enroll", "gallery=g", "input=people"]) == 0
    assert "Cy/both.png: it is given as 'Di' too" in capsys.readouterr().out
    loaded = Gallery.load(gallery)
    assert (loaded.names, len(loaded)) == ([BOBS_NAME, "Ann"], 5)


def test_a_face_is_chosen_by_those_enrolled_and_a_guess_is_told(gallery):
    loaded = Gallery.load(gallery)
    assert loaded.enroll("Ann", photo((10, 40, 50, ANN + 9), (80, 40, 60, STRANGER))) == 1
    assert loaded(PARTY, threshold=0.9)["names"] == ["Ann", BOBS_NAME, "unknown"]
    with pytest.warns(UserWarning, match="No photo shows 'Cy' alone"):
        loaded.enroll("Cy", PARTY)


def test_embeddings_may_be_a_list_of_tensors(gallery):
    loaded, rows = Gallery.load(gallery), list(torch.eye(9, dtype=torch.bfloat16)[3:5].requires_grad_())
    loaded.add(["Cy", "Di"], rows)
    assert loaded.search(rows[::-1])[0] == [["Di"], ["Cy"]]


def test_mistakes_are_worded_and_change_nothing(gallery, cwd, capsys, monkeypatch):
    store_threshold(monkeypatch, None)
    before = gallery.read_bytes()
    (cwd / "more/Empty").mkdir(parents=True)
    shutil.copytree(cwd / "people/Ann", cwd / "more/Cy")
    shutil.copytree(cwd / "people/Ann", cwd / "odd/Unknown")
    shutil.copytree(cwd / "people", cwd / "split/train")
    shutil.copytree(cwd / "people", cwd / "split/val")
    save(photo(), cwd / "things/Wall/1.png")
    (cwd / "list.csv").write_text("path,name\n")
    (cwd / "cut").write_bytes(before[:-50])
    for line, words in {
        "enroll gallery=g input=more remove=Ann": "there is no image of 'Empty'",
        "enroll gallery=g input=odd": "Nobody can be called 'Unknown'",
        "enroll gallery=g input=people/Ann": "has no folder of a person",
        "enroll gallery=g input=people mirror=false": "was made with another model",
        "enroll gallery=g remove=anne": "called 'anne'. It has 'Ann'.",
        "enroll gallery=g remove=Ann remove=Cy": "called 'Cy'",
        "enroll gallery=g input=list.csv": "lists no images",
        "enroll gallery=g input=split": "are splits, not people",
        "enroll gallery=g input=things": "add data.align=false",
        "enroll gallery=people input=people": "is a folder, and a gallery is one file",
        "enroll gallery=new input=people": "add checkpoint=MODEL",
        "enroll gallery=cut input=people": "is damaged",
        "identify gallery=new input=photos": "There is no gallery",
        "identify gallery=g input=photos": "Identify with threshold=COSINE",
    }.items():
        assert words in refusal(capsys, *line.split())
    assert gallery.read_bytes() == before and (cwd / "cut").read_bytes() == before[:-50]
    assert not (cwd / "new").exists() and not (cwd / "outputs").exists()


def test_a_small_gallery_takes_the_models_threshold_and_says_so(gallery, monkeypatch):
    store_threshold(monkeypatch, 0.8)
    with pytest.warns(UserWarning, match=r"too small(.|\n)*stored threshold, 0.800.*\n.* up to 0.54 with"):
        found = Gallery.load(gallery)([np.asarray(PARTY)[..., ::-1], photo()], bgr=True)
    assert [each["names"] for each in found] == [["Ann", BOBS_NAME, "unknown"], []]
    assert found[1]["boxes"].shape == (0, 4)


def test_python_refuses_what_cannot_be_enrolled(gallery):
    loaded = Gallery.load(gallery)
    with pytest.raises(UserError, match="Cannot enrol the image at index 1: no face"):
        loaded.enroll("Cy", [PARTY, photo()])
    for names, rows, words in [
        (["Cy"], np.ones((1, 8)), r"shape \[1, 8\]"),
        (["Cy"], np.ones((2, 9)), "1 names for 2"),
        (["Cy"], np.full((1, 9), np.nan), "not finite"),
        (["Cy"], ["photo.jpg"], "no block of numbers"),
        ([7], np.ones((1, 9)), "7 is no name"),
    ]:
        with pytest.raises(UserError, match=words):
            loaded.add(names, rows)
    assert len(loaded) == 3


def test_things_are_taken_whole_with_no_detector(trained, faces, cwd, monkeypatch):
    monkeypatch.setattr(yunet, "detector", lambda: pytest.fail("the detector was asked for"))
    images, gallery = sorted(faces.glob("*/0.png")), Gallery.create(trained)
    for image in images:
        assert gallery.enroll(image.parent.name, [image, image]) == 1
    gallery.add([f"other{n}" for n in range(20)], 3 * random_rows(20, 9))
    gallery.save("g")
    assert main(["identify", "gallery=g", f"input={images[3]}", "false_match_rate=0.2", "output_dir=o"]) == 0
    assert json.loads((cwd / "o/identify.json").read_text())["threshold"] == gallery.threshold(0.2)
    (row,) = table(cwd / "o/faces.csv")
    assert (row["name"], row["x2"], row["y2"]) == (images[3].parent.name, "11.0", "13.0")
    embeddings = Embedder.load(trained)(images)
    names, scores = Gallery.load("g").search(embeddings, k=2)
    assert [pair[0] for pair in names] == [image.parent.name for image in images]
    np.testing.assert_allclose(scores[:, 0], 1, atol=1e-5)


def test_the_docs_example_runs(gallery, cwd):
    gallery.rename("people.gallery")
    (grown := Gallery.load("people.gallery")).add(map(str, range(20)), random_rows(20, 9))
    grown.save("people.gallery")
    for name in ("cy1.jpg", "cy2.jpg", "party.jpg"):
        save(PARTY if name == "party.jpg" else photo((50, 40, 60, STRANGER)), cwd / name)
    (code,) = manual.blocks("docs/identify.md", "python")
    exec(code, scope := {})
    assert len(scope["found"]["names"]) == 3 and "Cy" in Gallery.load("people.gallery").names
