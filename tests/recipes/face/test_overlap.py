"""Ways in which a trained person, or the query's own photo, could reach a metric."""

import shutil

import pytest

from fulgurite.recipes.checkpoints.checkpoint import Checkpoint
from fulgurite.recipes.cli import main
from fulgurite.recipes.data.splits.overlap import Overlap
from fulgurite.recipes.data.splits.trained_on import TrainedOn
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.data import FaceData
from fulgurite.recipes.face.validation.retrieval import find_retrieval_files
from fulgurite.recipes.face.validation.sets import retrieval_set

from ..data.folders import crowd, write_people


def prepared(root, training=True, weights=None, **settings):
    settings = {key: value if key == "holdout" else str(value) for key, value in settings.items()}
    data = FaceData(
        root=root and str(root), image_size=(4, 2), batch_size=4, num_workers=0, weights=weights, **settings
    )
    data.prepare(training)
    return data


def checkpoint_of(data, path):
    record = data.overlap.after_training(by_identity=True)
    return Checkpoint(path, "face", data.class_names, {}, {"data.root": data.root}, {}, trained_on=record)


def packed(folder, *overrides):
    assert main(["pack", f"output_dir={folder}", "data.num_workers=0", "quality=null", *overrides]) == 0
    return folder


@pytest.mark.parametrize("name", ["val", "check"])
def test_a_validation_folder_among_the_identities_is_none(name, tmp_path):
    write_people(write_people(tmp_path, crowd(6, 3)) / name, crowd(3, 3, "q"))
    data = prepared(tmp_path, val_root=tmp_path / name)
    assert data.class_names == list(crowd(6, 1)) and len(data.verification.names) == 9


@pytest.mark.parametrize("form", ["one list", "two lists"])
def test_people_are_known_in_lists_whose_validation_labels_start_at_zero(form, tmp_path):
    files = sorted(write_people(tmp_path / "set", crowd(8, 4)).glob("*/*"))
    rows = [(file, i // 4, i < 12 and i % 4 < 2) for i, file in enumerate(files)]
    if form == "one list":
        lines = [f"{shutil.copy(file, tmp_path)},{label},{is_val}" for file, label, is_val in rows]
        (tmp_path / "list.csv").write_text("\n".join(["path,label,is_valid", *lines]))
        data = prepared(tmp_path / "list.csv")
    else:
        for name in ("train", "val"):
            lines = [f"{file} {label}" for file, label, is_val in rows if is_val == (name == "val")]
            (tmp_path / f"{name}.txt").write_text("\n".join(lines))
        data = prepared(tmp_path / "train.txt", val_root=tmp_path / "val.txt")
    assert data.class_names == list("34567") and data.verification


def test_a_packed_image_and_its_original_are_one_image(tmp_path):
    faces = write_people(tmp_path / "faces", crowd(6, 3))
    records = packed(tmp_path / "rec" / "packed", f"data.root={faces}")
    again = packed(tmp_path / "rec" / "again", f"data.root={records}", "data.image_size=[9,7]")
    others = write_people(tmp_path / "others", crowd(2, 2, "q"))
    pairs = packed(tmp_path / "bin", f"data.root={others}", f"data.val_root={faces}") / "faces.bin"
    for trained, measured in ((records, faces), (faces, records), (again, faces)):
        weights = checkpoint_of(prepared(trained, holdout=0), tmp_path / "a.ckpt")
        assert [each.is_trained_on for each in prepared(None, False, weights, val_root=measured).sets] == [
            True
        ]
        assert [each.is_trained_on for each in prepared(None, False, weights, bins=pairs).sets] == [True]

    (records / "train.rec.originals.npy").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        prepared(records)


def test_weights_without_a_record_are_followed_to_what_they_started_from(tmp_path, monkeypatch):
    faces, others = (write_people(tmp_path / name, crowd(4, 3, name)) for name in "pq")
    first = checkpoint_of(prepared(faces, holdout=0), tmp_path / "first.ckpt")
    monkeypatch.setattr(
        "fulgurite.recipes.checkpoints.training_data.read_checkpoint", {first.path: first}.get
    )
    values = {"data.root": str(others), "weights": str(first.path)}
    second = Checkpoint(tmp_path / "second.ckpt", "face", list(crowd(4, 1, "q")), {}, values, {})
    assert [each.is_trained_on for each in prepared(faces, False, second).sets] == [True]


def test_a_query_does_not_find_its_copy_in_the_gallery(tmp_path):
    gallery = write_people(tmp_path / "gallery", {"a": 3, "b": 3, "c": 1})
    for file in gallery.glob("*/*_0001.png"):
        (folder := tmp_path / "query" / file.parent.name).mkdir(parents=True)
        shutil.copy(file, folder / "asked.png")
    sides = [find_retrieval_files(tmp_path / name, name) for name in ("query", "gallery")]
    (found,) = retrieval_set(*sides, lambda files: (files, list(range(len(files)))), Overlap(TrainedOn(), 0))
    query, held = found.protocol.query, found.protocol.gallery
    assert (query.views[:, None] == held.views).nonzero().tolist() == [[0, 0], [1, 3]]
