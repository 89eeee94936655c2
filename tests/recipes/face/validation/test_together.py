"""All kinds of set in one command."""

import json
import os

import pytest

from fulgurite.recipes.cli import main
from fulgurite.recipes.face.validation.bins import write_bin

from ...running import TINY, metrics, write_faces
from ..test_ranks import launch
from .plain import evaluate, png, write_ijb, write_pairs

pytestmark = pytest.mark.usefixtures("cwd")


@pytest.fixture
def everything(cwd):
    write_faces(cwd / "faces")
    write_pairs(cwd / "faces/lfw.bin")
    write_pairs(cwd / "faces/agedb.bin", 15, seed=1)
    write_ijb(cwd / "ijb", loose=True)
    write_faces(cwd / "query", 3, 1, "other")
    write_faces(cwd / "gallery", 5, 3, "other")
    return ["data.root=faces", "data.ijb=ijb", "data.query=query", "data.gallery=gallery"]


@pytest.mark.slow
def test_two_processes_give_the_metrics_of_one(everything, cwd):
    launch(["train", *TINY, *everything, "trainer.devices=2", "data.batch_size=4", "output_dir=run"])
    found = metrics(cwd / "run", "val/")
    assert {"val/accuracy", "val/lfw/accuracy", "val/ijbc/tar_at_far_1e-2", "val/map"} <= set(found)
    assert evaluate("run", cwd / "one") == pytest.approx(found, abs=1e-5)


def test_check_lists_the_problems_of_every_set(everything, cwd):
    def check(*overrides):
        assert main(["check", "recipe=face", *overrides, "data.num_workers=0", "output_dir=out"]) == 0
        return json.loads((cwd / "out/dataset.json").read_text())

    assert check(*everything) == {"version": 1, "images": 60, "classes": 12, "problems": []}
    assert check("data.bins=faces/lfw.bin") == {"version": 1, "images": 85, "classes": 1, "problems": []}
    images, same = write_pairs(cwd / "faces/lfw.bin")
    write_bin(cwd / "faces/lfw.bin", [*map(png, images[:-1]), b"junk"], same)
    os.truncate(cwd / "faces/agedb.bin", 2000)
    (cwd / "ijb/loose_crop/4.png").unlink()
    (cwd / "gallery/other4/1.png").write_text("no picture")
    problems = "\n".join(check(*everything)["problems"])
    for words in ("agedb.bin is cut short", "lfw.bin, pair 43, second", "loose_crop/4.png", "other4/1.png"):
        assert words in problems
