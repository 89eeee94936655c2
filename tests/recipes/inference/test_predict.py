import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fulgurite.recipes import Embedder
from fulgurite.recipes.cli import main
from fulgurite.recipes.data.sources.recordio import write_records
from fulgurite.recipes.errors import Stopped
from fulgurite.recipes.inference.inputs import Inputs
from fulgurite.recipes.inference.npy_writer import npy_writer

from ..running import checkpoint, contents, refusal
from .models import FACE, noise, reference, run


def table(file):
    with file.open(encoding="utf-8", newline="") as text:
        return list(csv.reader(text))


def embedded(folder):
    return np.load(folder / "names.npy").tolist(), np.load(folder / "embeddings.npy", mmap_mode="r")


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_keep_their_names_around_unreadable_files(trained, faces, tmp_path, workers):
    photos = shutil.copytree(faces, tmp_path / "photos")
    shutil.copy(faces / "person3/1.png", photos / "=猫, a\nb.PNG")
    good = sorted(file.relative_to(photos).as_posix() for file in photos.rglob("*.*"))
    bad = ["0.jpg", *(f"person1/2{letter}.png" for letter in "abcdefg"), "z.png"]  # a whole batch among them
    for name in [*bad, "notes.txt", ".hidden.png"]:
        (photos / name).write_bytes(b"?")
    out = tmp_path / "out"
    about = run(
        "predict", trained, out, f"input={photos}", "data.batch_size=4", f"data.num_workers={workers}"
    )
    names, rows = embedded(out)
    assert sorted(names) == good
    np.testing.assert_allclose(rows, reference(trained, [photos / name for name in names]), atol=1e-5)
    assert [row[0] for row in table(out / "unreadable.csv")] == ["file", *bad]
    assert about.items() >= {"version": 1, "images": 61, "unreadable": 9, "image_folder": str(photos)}.items()


def stopped_after_a_batch(monkeypatch, *settings):
    """Give the folder of what a predict that got SIGTERM has kept."""
    batches = Inputs.batches

    def one_batch(inputs):
        yield next(batches(inputs))
        raise Stopped(143)

    monkeypatch.setattr(Inputs, "batches", one_batch)
    assert main(["predict", *settings, "data.batch_size=2", "output_dir=out"]) == 143
    (kept,) = Path("out").iterdir()
    assert kept.name == "incomplete"
    return kept


def test_the_embeddings_so_far_are_kept_when_a_signal_comes(trained, faces, cwd, monkeypatch):
    names, rows = embedded(stopped_after_a_batch(monkeypatch, f"checkpoint={trained}", f"input={faces}"))
    assert len(names) == 2
    np.testing.assert_allclose(rows, reference(trained, [faces / name for name in names]), atol=1e-5)


def test_records_are_embedded_and_mirroring_can_be_turned_off(trained, faces, tmp_path):
    files = sorted(faces.glob("person[12]/*"))
    write_records(tmp_path, [(place // 5, file.read_bytes()) for place, file in enumerate(files)], (13, 11))
    about = run("predict", trained, tmp_path / "out", f"input={tmp_path}", "mirror=false")
    names, rows = embedded(tmp_path / "out")
    np.testing.assert_allclose(rows, reference(trained, files, mirror=False), atol=1e-5)
    assert len(set(names)) == 10 and about["mirror"] is False


def test_landmarks_align_and_faces_without_them_are_listed(trained, cwd):
    for name in "abcd":
        Image.fromarray(noise(70, 60, 3)).save(f"{name}.png")
    points = {"d.png": FACE + 4, "c.png": FACE + 900, "a.png": FACE}
    lines = [",".join([name, *map(str, each.ravel())]) for name, each in points.items()]
    (cwd / "points.csv").write_text("\n".join(lines))
    run("predict", trained, cwd / "out", "input=.", "landmarks=points.csv")
    names, rows = embedded(cwd / "out")
    assert names == ["a.png", "d.png"]
    np.testing.assert_allclose(rows, Embedder.load(trained)(names, [FACE, FACE + 4]), atol=1e-5)
    (_, first, second) = table(cwd / "out/unreadable.csv")
    assert first[0] == "b.png" and "missing" in first[1] and "outside" in second[1]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("top=3", "top= is for classify checkpoints"),
        ("threshold=0", "threshold= is for wsddn checkpoints"),
        ("input=empty", "holds no images"),
        ("input=broken.jpg", "broken.jpg: it is empty"),
        ("landmarks=gone.csv", "does not exist"),
        ("trainer.precision=bf16-true", "must be one of 32-true"),
        ("trainer.devices=2", "this command uses one"),
        ("output_dir=taken", "already holds names.npy"),
        ("output_dir=broken.jpg", "Cannot write to"),
        ("checkpoint=diverged.ckpt", "is not finite"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(trained, faces, cwd, capsys, mistake, words):
    for name in ("empty/notes.txt", "taken/names.npy", "broken.jpg"):
        (cwd / name).parent.mkdir(exist_ok=True)
        (cwd / name).write_bytes(b"mine")
    content = checkpoint(trained)
    content["state_dict"]["backbone.fc.weight"][0, 0] = torch.nan
    torch.save(content, "diverged.ckpt")
    before = contents(cwd)
    usual = f"checkpoint={trained}", f"input={faces}", "output_dir=out"
    kept = [each for each in usual if each.split("=")[0] != mistake.split("=")[0]]
    assert words in refusal(capsys, "predict", *kept, mistake)
    assert contents(cwd) == before and not (cwd / "out").exists()


@given(st.lists(st.integers(0, 400), max_size=5), st.integers(1, 7))
def test_a_growing_array_is_its_blocks_in_order(tmp_path_factory, counts, width):
    file, whole = tmp_path_factory.mktemp("rows") / "a.npy", noise(sum(counts), width)
    count = 0
    with npy_writer(file, "<f4", width) as append:
        for block in np.split(np.asfortranarray(whole), np.cumsum(counts, dtype=int)):
            append(block)
            assert len(np.load(file)) == (count := count + len(block))
    np.testing.assert_array_equal(np.load(file), whole.astype(np.float32), strict=True)
