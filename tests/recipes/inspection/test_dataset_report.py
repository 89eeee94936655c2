import json

import numpy as np
import pytest
from PIL import Image

from fulgurite.recipes.cli import main
from fulgurite.recipes.face.synthetic import TRAINING_PEOPLE, TRAINING_PHOTOS, UNSEEN_PEOPLE, UNSEEN_PHOTOS

from ..running import contents, refusal, train, write_faces

pytestmark = pytest.mark.usefixtures("cwd")
each_recipe = pytest.mark.parametrize("recipe", ["face", "classify"])


def check(folder, *overrides):
    assert main(["check", *overrides, f"output_dir={folder}"]) == 0
    return json.loads((folder / "dataset.json").read_bytes())


def cut_short(path):
    """A JPEG whose header is whole."""
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (61, 83, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:1500])


@each_recipe
def test_a_clean_set_is_counted_and_the_folder_stays_free_for_a_run(recipe, faces, cwd, capsys):
    for _ in range(2):
        record = check(cwd / "out", f"recipe={recipe}", f"data.root={faces}")
        assert record == {"version": 1, "images": 60, "classes": 12, "problems": []}
    assert " 5  person11\n" in capsys.readouterr().out
    if recipe == "face":
        train(faces, cwd / "out", "trainer.max_steps=1")


@pytest.mark.slow
@each_recipe
def test_each_fault_is_listed_once_from_every_split(recipe, cwd, capsys):
    write_faces(cwd / "set" / "train", people=14)
    write_faces(cwd / "set" / "val", people=3, prefix="person" if recipe == "classify" else "stranger")
    broken = [cwd / "set/train/person3/cut.jpg", next((cwd / "set/val").iterdir()) / "text.png"]
    cut_short(broken[0])
    broken[1].write_text("no picture")
    (cwd / "set/train/nobody").mkdir()
    record = check(cwd, f"recipe={recipe}", "data.root=set", "data.num_workers=2")
    assert (record["images"], record["classes"]) == (85, 14 if recipe == "classify" else 17)
    named = [problem.split()[0] for problem in record["problems"]]
    assert named == list(map(str, [broken[0], cwd / "set/train/nobody", broken[1]]))
    assert "training would stop" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "prefix", "words"),
    [("face", "person", "Leaving 15 of 60 images"), ("classify", "other", "not trained on: 'other0'")],
)
def test_trainings_warnings_and_refusals_are_problems(recipe, prefix, words, faces, cwd):
    write_faces(cwd / "val", people=3, prefix=prefix)
    record = check(cwd, f"recipe={recipe}", f"data.root={faces}", "data.val_root=val")
    (problem,) = record["problems"]
    assert words in problem and record["images"] == 75


@pytest.mark.parametrize(("recipe", "classes"), [("classify", 10), ("face", TRAINING_PEOPLE + UNSEEN_PEOPLE)])
def test_the_built_in_sets(recipe, classes, cwd):
    assert main(["check", f"recipe={recipe}", "data.image_size=8"]) == 0
    (file,) = cwd.glob(f"outputs/{recipe}-check-*/dataset.json")
    images = (
        1797 if recipe == "classify" else TRAINING_PEOPLE * TRAINING_PHOTOS + UNSEEN_PEOPLE * UNSEEN_PHOTOS
    )
    assert json.loads(file.read_bytes()) == {
        "version": 1,
        "images": images,
        "classes": classes,
        "problems": [],
    }


@each_recipe
def test_data_that_cannot_be_read_is_refused(recipe, cwd, capsys):
    for name in ("a", "b"):
        (cwd / "set" / name).mkdir(parents=True)
    assert "does not exist" in refusal(capsys, "check", f"recipe={recipe}", "data.root=nowhere")
    assert "no labelled images" in refusal(capsys, "check", f"recipe={recipe}", "data.root=set")
    for name in ("a/1", "a/2", "b/1", "b/2"):
        (cwd / "set" / f"{name}.png").touch()
    assert "set" in refusal(capsys, "check", f"recipe={recipe}", "data.root=set")
    assert not (cwd / "outputs").exists()


@each_recipe
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_split_with_no_readable_image_fails(recipe, split, cwd, capsys):
    for name in ("train", "val"):
        write_faces(cwd / "set" / name, people=3 + (name == "train"))
    for file in (cwd / "set" / split).glob("*/*.png"):
        file.write_text("no picture")
    message = refusal(capsys, "check", f"recipe={recipe}", "data.root=set", "output_dir=out")
    assert f"images in {cwd / 'set' / split} can be read" in message
    assert message.splitlines()[-1] in json.loads((cwd / "out/dataset.json").read_bytes())["problems"]


def test_a_gallery_with_no_readable_image_fails(faces, cwd, capsys):
    for name in ("query", "gallery"):
        write_faces(cwd / name, people=3, prefix="stranger")
    for file in cwd.glob("gallery/*/*.png"):
        file.write_text("no picture")
    sets = f"data.root={faces}", "data.query=query", "data.gallery=gallery"
    assert f"{cwd / 'gallery'} can be read" in refusal(capsys, "check", "recipe=face", *sets)


@pytest.mark.parametrize("text", ['{"images": [], "annotations": []}', "notes"])
def test_a_users_file_of_the_same_name_is_kept(text, faces, cwd, capsys):
    (cwd / "dataset.json").write_text(text)
    before = contents(cwd)
    assert "would overwrite" in refusal(capsys, "check", "recipe=face", f"data.root={faces}", "output_dir=.")
    assert contents(cwd) == before
