import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

from fulgurite.recipes.cli import main
from fulgurite.recipes.data.loading.module import ImageData
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.data.splits.draw import draw_images
from fulgurite.recipes.data.splits.holdout import Holdout
from fulgurite.recipes.data.splits.overlap import HashedImages
from fulgurite.recipes.errors import UserError

from ....running import TINY, metrics, refusal, train
from .reference import im2rec, insightface, write


def jpeg(key):
    stream = io.BytesIO()
    Image.new("RGB", (11, 13), (key % 256,) * 3).save(stream, "JPEG", quality=100)
    return stream.getvalue()


def with_a_billion_pixels(image):
    size = image.index(b"\xff\xc0") + 5
    return image[:size] + struct.pack(">HH", 40_000, 25_000) + image[size + 4 :]


def packed(faces, folder, layout):
    files = find_images(faces)
    first = int(layout is insightface)
    return write(
        folder / "Set.rec", layout(files.labels.tolist(), lambda key: files.encoded(key - first))
    ).parent


def test_records_train_and_evaluate_as_their_folders_do(faces, trained, tmp_path):
    run = train(packed(faces, tmp_path / "data", insightface), tmp_path / "run", "data.cache_gib=0")
    assert metrics(run, "val") == pytest.approx(metrics(trained, "val"))
    assert main(["eval", f"checkpoint={run}", f"output_dir={tmp_path / 'eval'}"]) == 0
    assert metrics(tmp_path / "eval", "val").keys() >= metrics(run, "val").keys() != set()


@pytest.mark.slow
def test_classify_holds_out_records_and_finds_them_again(faces, tmp_path):
    root, settings = packed(faces, tmp_path / "data", im2rec), ["recipe=classify", *TINY[1:]]
    assert main(["train", *settings, f"data.root={root}", f"output_dir={tmp_path / 'run'}"]) == 0
    moved = root.rename(tmp_path / "moved")
    last = tmp_path / "run/checkpoints/last.ckpt"
    assert main(["eval", f"checkpoint={last}", f"data.root={moved}", f"output_dir={tmp_path / 'eval'}"]) == 0
    assert metrics(tmp_path / "eval")["val/accuracy"] == metrics(tmp_path / "run")["val/accuracy"]
    assert len(Holdout.load(tmp_path / "run/split.json").images) == 24


def test_a_large_set_holds_out_a_bounded_number(tmp_path, monkeypatch):
    monkeypatch.setattr("fulgurite.recipes.data.splits.draw._MAX_RECORDS", 10)
    files = find_images(write(tmp_path / "a.rec", im2rec([0, 1] * 100)))
    held = draw_images(HashedImages.read(files, 0), 0.2, 0, np.zeros(200, bool))
    assert np.bincount(files.labels[held]).tolist() == [5, 5]


def test_a_split_is_not_applied_to_other_records_of_the_same_names(tmp_path):
    files = find_images(write(tmp_path / "train.rec", im2rec([0, 1, 1])))
    with pytest.raises(UserError, match="contradict the labels"):
        Holdout(identities=["0", "1"], pairs=[(files.name(0), files.name(1), True)]).pairs_in(files)


@pytest.mark.parametrize("recipe", ["face", "classify"])
def test_check_lists_each_problem_with_its_record(tmp_path, recipe):
    records = insightface([label for label in range(12) for _ in range(5)], jpeg)
    records[3] = (4, [0, 1], jpeg(4)[:-20])
    records[8] = (9, [1, 1], with_a_billion_pixels(jpeg(9)))
    records[20] = (21, [4.5, 1], jpeg(21))
    rec = write(tmp_path / "data/train.rec", records)
    rec.write_bytes(rec.read_bytes()[:-40] + bytes(40))
    (rec.parent / "property").write_text("13,13,11")
    assert main(["check", f"recipe={recipe}", f"data.root={rec.parent}", f"output_dir={tmp_path}"]) == 0
    report = json.loads((tmp_path / "dataset.json").read_text())
    assert (report["images"], report["classes"]) == (57, 12)
    expected = [
        "72 is damaged",
        "says 13 classes",
        "record 4 cannot",
        "9 cannot be read: it claims",
        "label, 4.5,",
    ]
    assert [part in problem for part, problem in zip(expected, report["problems"], strict=True)] == [True] * 5


def test_a_broken_image_is_skipped_when_its_batch_comes(tmp_path, caplog):
    records = im2rec(range(200), jpeg)
    records[77] = (77, 77, jpeg(77)[:-20])
    files = find_images(write(tmp_path / "train.rec", records))
    data = ImageData(image_size=(13, 11), batch_size=8, num_workers=2, cache_gib=0)
    data.tally.total = len(files)
    data.train_set = data.load(files)
    batches = list(data.train_dataloader())
    assert all(images[:, 0, 0, 0].tolist() == labels.tolist() for images, labels in batches)
    assert sum(len(labels) for _, labels in batches) == 200
    assert caplog.text.count("train.rec, record 77") == 1


def test_preview_shows_records_and_names_a_truncated_file(tmp_path, capsys):
    rec = write(tmp_path / "data/train.rec", im2rec([0, 1, 1], lambda _: jpeg(200)))
    command = ["preview", "recipe=face", f"data.root={rec.parent}", f"output_dir={tmp_path}"]
    assert main(command) == 0
    assert (np.asarray(Image.open(tmp_path / "preview.png").convert("RGB")) == 200).all(2).mean() > 0.05
    rec.write_bytes(rec.read_bytes()[:-9])
    assert f"{rec} is truncated" in refusal(capsys, *command)
