import time

import pytest

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.run.folder import Claim, atomic_write

from ..commands import TINY, metrics, refusal, train


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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


def test_a_users_pair_list_is_not_replaced_by_the_split(faces, tmp_path, capsys):
    (tmp_path / "pairs.txt").write_text("mine")
    assert "pairs.txt" in refusal(capsys, "train", *TINY, f"data.root={faces}", f"output_dir={tmp_path}")
    assert contents(tmp_path) == {tmp_path / "pairs.txt": b"mine"}
