import json
import zipfile

import numpy as np
import pytest

from fulgurite.recipes import UserError
from fulgurite.recipes.face.gallery import file as module
from fulgurite.recipes.face.gallery.file import Header, recall
from fulgurite.recipes.face.gallery.people import People
from fulgurite.recipes.face.gallery.record import ModelRecord

from .test_index import index_of, random_rows

ROWS = random_rows(6, 8)


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "here").mkdir()
    (folder / "model.onnx").touch()
    model = ModelRecord(str(folder / "model.onnx"), ["preprocess.mean=[1,2,3]", "mirror=false"], "abc", None)
    People(Header(model, "photos"), index_of(ROWS, ["Zoë", "Bob", "Cy"] * 2)).write(folder / "g")
    return folder / "g"


@pytest.fixture(params=[2**26, 0], ids=["in memory", "mapped"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(module, "_MAX_IN_MEMORY", request.param)


def rewrite_header(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(header := json.loads(members["gallery.json"]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"gallery.json": json.dumps(header)}).items():
            archive.writestr(name, content)


@pytest.mark.usefixtures("_either_way")
def test_nothing_of_a_removed_person_stays_in_the_file(path):
    path.chmod(0o600)
    people = People.read(path)
    people.remove("Bob")
    people.write(path)
    assert not any(trace in path.read_bytes() for trace in (b"Bob", ROWS[1].tobytes(), ROWS[4].tobytes()))
    assert {each.name for each in path.parent.iterdir()} == {"g", "model.onnx"}
    assert path.stat().st_mode & 0o777 == 0o600
    with np.load(path) as arrays:
        np.testing.assert_array_equal(arrays["embeddings"], ROWS[[0, 2, 3, 5]])
    for index in (people.index, People.read(path).index):
        assert list(index.names) == ["Zoë", "Cy"]
        assert index.search(ROWS[[5, 3]])[0].tolist() == [[1], [0]]


@pytest.mark.usefixtures("_either_way")
def test_any_damage_is_refused_or_harmless(path):
    whole, good, refused = path.read_bytes(), People.read(path), 0
    flipped = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for content in [b"", b"text", whole[:-30], whole[: len(whole) // 2], *flipped]:
        path.unlink()
        path.write_bytes(content)
        try:
            people = People.read(path)
        except UserError as error:
            refused += "is damaged, or is not a gallery" in str(error)
            continue
        assert (people.header, people.index.names) == (good.header, good.index.names)
        np.testing.assert_array_equal(people.index.embeddings(np.arange(6)), ROWS)
    assert refused > len(flipped) / 2


def test_a_name_in_another_spelling_can_be_removed(path):
    People(People.read(path).header, index_of(ROWS[:2], ["Zoe\u0308 ", "Bob"])).write(path)
    assert People.read(path).remove("Zo\u00eb") == 1


def test_a_later_version_is_refused(path):
    rewrite_header(path, lambda header: header.update(version=2))
    with pytest.raises(UserError, match="has version 2; this release reads 1"):
        People.read(path)


@pytest.mark.parametrize(
    "override",
    ["backbone._target_=my.Net", "+backbone.x={_target_:my.Net}", "mirror=${seed}", "output_dir=a"],
)
def test_a_gallery_brings_only_plain_settings_of_its_model(path, override):
    rewrite_header(path, lambda header: header["model"]["overrides"].append(override))
    with pytest.raises(UserError, match="is damaged"):
        recall([f"gallery={path}", "input=photos"])


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    before, people = path.read_bytes(), People.read(path)
    people.remove("Bob")
    monkeypatch.setattr(np, "save", fill_the_disk)
    with pytest.raises(UserError, match=r"Cannot write the gallery .*No space left"):
        people.write(path)
    assert path.read_bytes() == before and len(list(path.parent.iterdir())) == 2


def test_a_second_writer_does_not_undo_the_first(path):
    first, second = People.read(path), People.read(path)
    first.remove("Bob")
    first.write(path)
    second.write(path.with_name("backup"))
    with pytest.raises(UserError, match="Another process has changed"):
        second.write(path)
    assert "Bob" not in People.read(path).index.names


def test_a_read_only_gallery_is_not_replaced(path):
    path.chmod(0o444)
    with pytest.raises(UserError, match="is read-only"):
        People.read(path).write(path)


def test_the_model_is_found_beside_a_moved_gallery_or_asked_for(path):
    folder = path.parent.rename(path.parent.with_name("there"))
    typed = [f"gallery={folder / 'g'}", "input=photos", "mirror=true"]
    assert recall(typed) == [f"checkpoint='{folder / 'model.onnx'}'", "preprocess.mean=[1,2,3]"]
    (folder / "model.onnx").unlink()
    with pytest.raises(UserError, match=r"is no longer at .*\nSay where it is now, with checkpoint="):
        recall(typed)
    assert recall([*typed, "checkpoint=moved.onnx"]) == ["preprocess.mean=[1,2,3]"]
    assert recall([typed[0], "remove=Bob"]) == []
