"""What our commands write inside a set is no part of it."""

import shutil

import pytest

from fulgurite.recipes.cli import main
from fulgurite.recipes.data.sources.layouts import find_images, find_splits
from fulgurite.recipes.data.sources.listing import files_below
from fulgurite.recipes.data.sources.outputs import is_our_output
from fulgurite.recipes.data.sources.sampling import sample_images
from fulgurite.recipes.face.validation.pair_list import find_pair_list

from ..folders import write_image, write_people


@pytest.fixture(scope="module")
def outputs(trained, tmp_path_factory):
    """A run, with two previews, a check, predictions and a detector's drawings in its folder."""
    folder, faces = tmp_path_factory.mktemp("outputs"), tmp_path_factory.mktemp("faces")
    shutil.copytree(trained, folder, dirs_exist_ok=True)
    write_people(faces, dict.fromkeys("abcd", 2))
    for command in ("preview", "preview", "check"):
        assert main([command, "recipe=classify", f"data.root={faces}", f"output_dir={folder}"]) == 0
    assert main(["predict", f"checkpoint={trained}", f"input={faces}", f"output_dir={folder / 'more'}"]) == 0
    write_image(folder / "drawn/a/1.jpg")
    write_image(folder / "pictures/CFP-FP_scores.png")
    write_image(folder / "wandb/offline-run-1/files/media/images/roc.png")
    for name in ("detections.json", "detections.csv"):
        (folder / name).touch()
    assert (folder / "pictures/augmented.png").exists() and is_our_output(folder)
    return folder


def images(root):
    files = find_images(find_splits(root)[0])
    return [files.path(index) for index in range(len(files))]


@pytest.mark.slow
@pytest.mark.parametrize("output_dir", [".", "run", "runs/0", "train", "test", "al", "al/run"])
def test_no_output_is_listed_and_no_photo_is_lost(outputs, tmp_path, output_dir):
    write_people(tmp_path, {"al": 2, "pictures": 2, "tables": 2})
    write_image(tmp_path / "al/preview-9.png")
    before = images(tmp_path)
    shutil.copytree(outputs, tmp_path / output_dir, dirs_exist_ok=True)
    assert find_splits(tmp_path) == (tmp_path, None)
    assert images(tmp_path) == before == sorted(map(str, sample_images(tmp_path, 0)))
    assert [str(tmp_path / n) for n in files_below(tmp_path) if not n.endswith("dataset.json")] == before
    assert find_pair_list([tmp_path], "val") is None


def test_a_run_changes_no_layout(outputs, tmp_path):
    for name in ("market/0001_c1.jpg", "market/0002_c1.jpg", "split/train/al/1.jpg", "split/test/bo/1.jpg"):
        write_image(tmp_path / name)
    for output_dir in ("market/run", "split/val"):
        shutil.copytree(outputs, tmp_path / output_dir)
    assert find_images(tmp_path / "market").class_names == ["1", "2"]
    assert find_splits(tmp_path / "split") == (tmp_path / "split/train", tmp_path / "split/test")
