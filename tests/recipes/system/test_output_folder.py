import time

import pytest

from fulgurite.recipes.cli import main
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.data.sources.sampling import sample_images
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.system.output_folder import Claim, atomic_write

from ..running import TINY, contents, metrics, refusal, train, write_faces


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError, match="full"), atomic_write(tmp_path / "file") as file:
        file.write(b"half of the new")
        raise OSError("disk full")
    assert contents(tmp_path) == {tmp_path / "file": b"old"}


def test_runs_of_the_same_second_get_their_own_folders(cwd, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "now")
    assert [Claim(None, "face").path.name for _ in range(3)] == ["face-now", "face-now-2", "face-now-3"]


def test_a_run_that_has_only_just_started_holds_its_folder(tmp_path):
    Claim(tmp_path, "face")
    with pytest.raises(UserError, match="already holds a run"):
        Claim(tmp_path, "face")


def test_no_command_overwrites_another_run(trained, faces, tmp_path, capsys):
    other, before = train(faces, tmp_path / "other", "trainer.max_steps=1"), contents(trained)
    for line in (
        ["train", *TINY, f"data.root={faces}"],
        ["train", f"resume={other}"],
        ["eval", f"checkpoint={trained}"],
    ):
        assert "already holds a run" in refusal(capsys, *line, f"output_dir={trained}")
    assert contents(trained) == before


def test_a_failed_start_in_the_users_folder_keeps_their_files_and_blocks_nothing(faces, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    line = ["train", *TINY, f"data.root={faces}", f"output_dir={tmp_path}"]
    refusal(capsys, *line, "trainer.val_check_interval=99")
    assert metrics(train(faces, tmp_path, "trainer.max_steps=1"))["step"] == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["pairs.txt", "split.json"])
def test_a_users_file_is_not_replaced_by_the_split(name, faces, tmp_path, capsys):
    (tmp_path / name).write_text('{"version": 1}')
    assert name in refusal(capsys, "train", *TINY, f"data.root={faces}", f"output_dir={tmp_path}")
    assert contents(tmp_path) == {tmp_path / name: b'{"version": 1}'}


def test_outputs_inside_the_data_are_never_taken_for_images(cwd):
    write_faces(cwd)
    assert main(["preview", "recipe=face", "data.root=.", "data.image_size=9"]) == 0
    assert main(["train", *TINY, "data.root=.", "trainer.max_steps=1"]) == 0
    assert len(list(cwd.glob("outputs/**/*.png"))) == 4
    assert len(find_images(cwd)) == len(list(sample_images(cwd, 0))) == 60
