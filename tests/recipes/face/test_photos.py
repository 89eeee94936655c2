"""The commands on raw photos."""

import io
import json
import logging

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite.recipes import Embedder, UserError
from fulgurite.recipes.checkpoints.checkpoint import read_checkpoint
from fulgurite.recipes.cli import main
from fulgurite.recipes.config.planning import plan
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.face.data import FaceData
from fulgurite.recipes.face.photos import choosing_model, preview_sources
from fulgurite.recipes.inference.network import Network

from ..checkpoints.graphs import linear_model
from ..data.faces import stand_in
from ..data.faces.stand_in import blue_of, photo, save
from ..running import train

PREPROCESS = ("preprocess.mean=0.5", "preprocess.std=0.5", "preprocess.bgr=false")


@pytest.fixture
def detector(monkeypatch, tmp_path):
    return stand_in.install(monkeypatch, tmp_path / "cache")


@pytest.fixture
def people(tmp_path, detector):
    """Six people, whose blue is 40 times their number, and a landscape among the first one's photos."""
    for person in range(6):
        for index in range(3):
            save(photo((30 * index, 20, 60, 40 * person)), tmp_path / f"people/{person}/{index}.png")
    save(photo(), tmp_path / "people/0/00.png")
    return tmp_path / "people"


@pytest.mark.parametrize("cache_gib", [0, 1])
def test_every_set_of_a_run_holds_the_faces_under_their_own_names(people, cache_gib, caplog):
    caplog.set_level(logging.INFO)
    settings = {"image_size": (28, 28), "batch_size": 4, "num_workers": 0, "cache_gib": cache_gib}
    data = FaceData(root=str(people), holdout=0.33, **settings)
    data.prepare(training=True)
    trained = [40 * int(data.class_names[label]) for label in data.train_set.labels]
    assert list(map(blue_of, data.train_set.pixels_at(range(len(trained))))) == trained
    held = [40 * int(name[0]) for name in data.verification.names]
    assert list(map(blue_of, data.sets[0].parts[0].images.pixels_at(range(len(held))))) == held
    assert len(trained + held) == 18
    assert caplog.text.count("taken as photos") == caplog.text.count("00.png: no face") == 1

    search = FaceData(query=str(people), gallery=str(people), **settings)
    search.prepare(training=False)
    assert blue_of(search.sets[0].parts[0].images.pixels_at([17])[0]) == 200


def test_a_set_without_faces_is_refused_if_told_to_align(detector, tmp_path):
    for grey in range(4):
        save(photo(grey=grey), tmp_path / f"things/{grey % 2}/{grey}.png")
    data = FaceData(root=str(tmp_path / "things"), image_size=(8, 8), batch_size=4, align=True, holdout=0)
    with pytest.raises(UserError, match=r"(?s)No face was found in .*data\.align=false"):
        data.prepare(training=True)


def test_pack_stores_the_faces_and_lists_the_rest(people, tmp_path):
    assert main(["pack", f"data.root={people}", f"output_dir={tmp_path / 'out'}", "quality=null"]) == 0
    packed = find_images(tmp_path / "out")
    blues = [blue_of(Image.open(io.BytesIO(packed.encoded(index)))) for index in range(len(packed))]
    assert blues == (40 * packed.labels).tolist()
    assert json.loads((tmp_path / "out/identities.json").read_text())["skipped"] == {
        "0/00.png": "no face was found in it"
    }


def test_pack_with_a_model_takes_the_person_rather_than_a_larger_stranger(people, tmp_path, monkeypatch):
    def who(self, crops):
        return np.eye(7)[crops[:, 56, 56, 2] // 40]

    monkeypatch.setattr(Network, "embed", who)
    save(photo((10, 20, 50, 40), (80, 20, 100, 240)), people / "1/group.png")
    linear_model(tmp_path / "m.onnx", (1, 3, 112, 112))
    model = [f"checkpoint={tmp_path / 'm.onnx'}", *PREPROCESS]
    assert (
        main(["pack", *model, f"data.root={people}", f"output_dir={tmp_path / 'out'}", "quality=null"]) == 0
    )
    packed = find_images(tmp_path / "out")
    blues = [blue_of(Image.open(io.BytesIO(packed.encoded(index)))) for index in range(len(packed))]
    assert (len(blues), blues) == (19, (40 * packed.labels).tolist())


def test_the_embedder_keeps_no_landmarks_of_images_in_memory(people, tmp_path):
    linear_model(tmp_path / "m.onnx", (1, 3, 112, 112))
    embed = Embedder.load(tmp_path / "m.onnx", *PREPROCESS, device="cpu")
    of_frame = embed(np.asarray(Image.open(people / "1/1.png")))
    assert not list((tmp_path / "cache").rglob("*.npy"))
    assert (of_frame == embed(people / "1/1.png")).all()
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 1


def test_preview_shows_the_photo_and_gives_the_model_its_face(people):
    sources = preview_sources(plan("preview", ["recipe=face", f"data.root={people}"]), people)
    path, _, read = next(source for source in sources if not source[0].endswith("00.png"))
    assert blue_of(read((28, 28), "stretch")) == 40 * int(path.split("/")[-2])
    assert not read((256, 256), "pad")[0].any()


def test_check_lists_a_photo_without_a_face(people, tmp_path):
    assert main(["check", "recipe=face", f"data.root={people}", f"output_dir={tmp_path / 'out'}"]) == 0
    problems = json.loads((tmp_path / "out/dataset.json").read_text())["problems"]
    assert sum("00.png: no face" in problem for problem in problems) == 1


@pytest.mark.slow
def test_a_run_records_its_choice_and_its_model_takes_photos(people, detector, tmp_path):
    run = train(people, tmp_path / "run", "trainer.max_epochs=1")
    assert read_checkpoint(run).values["data.kind"] == "photos"
    assert "00.png" in (run / "faceless.csv").read_text()
    assert choosing_model(plan("eval", [f"checkpoint={run}"])) is None
    assert choosing_model(plan("eval", [f"checkpoint={run}", f"data.val_root={people}"]))

    calls, out = detector.calls, tmp_path / "out"
    assert main(["predict", f"checkpoint={run}", f"input={people}", f"output_dir={out}"]) == 0
    names, embed = np.load(out / "names.npy").tolist(), Embedder.load(run, device="cpu")
    assert (len(names), detector.calls) == (18, calls)
    assert "0/00.png,no face" in (out / "unreadable.csv").read_text()
    expected = np.load(out / "embeddings.npy")
    np.testing.assert_allclose(embed([people / name for name in names]), expected, atol=1e-5)
    bgr = np.asarray(Image.open(people / names[-1]))[..., ::-1]
    np.testing.assert_allclose(embed(bgr, bgr=True), expected[-1], atol=1e-5)
    with pytest.raises(UserError, match=r"00\.png: no face"):
        embed(people / "0/00.png")

    content = torch.load(run / "checkpoints/last.ckpt")
    for key in ("data.align", "data.kind"):
        del content["fulgurite"]["settings"]["values"][key]
    torch.save(content, old := tmp_path / "old.ckpt")
    whole = Embedder.load(run, "data.align=false", device="cpu")(file := people / names[-1])
    assert (Embedder.load(old, device="cpu")(file) == whole).all()
    assert (Embedder.load(old, "data.align=auto", device="cpu")(file) == embed(file)).all()
    assert (whole != embed(file)).any()
