"""What was packed trains and scores as its source does."""

import pytest
import torch
from PIL import Image

from fulgurite.recipes.cli import main

from ..running import checkpoint, history, metrics, train, write_faces
from .test_pack import pack, records, write_pairs


def test_training_gives_the_same_weights_and_scores(tmp_path):
    """A tenth identity tells a sort by name from a sort by number. Validation pairs are drawn."""
    write_faces(tmp_path / "faces/train", people=12, photos=2)
    write_faces(tmp_path / "faces/val", people=5, prefix="other")
    Image.effect_noise((31, 20), 60).save(tmp_path / "faces/train/person3/grey.jpg")
    packed = pack(tmp_path / "packed", f"data.root={tmp_path / 'faces'}", "quality=null")
    plain, twin = (
        train(root, tmp_path / f"run on {root.name}", "data.holdout=null", "trainer.max_epochs=1")
        for root in (tmp_path / "faces", packed)
    )
    assert history(plain, "train/loss") == history(twin, "train/loss") != {}
    torch.testing.assert_close(
        checkpoint(plain)["state_dict"], checkpoint(twin)["state_dict"], rtol=0, atol=0
    )
    assert metrics(plain)["val/accuracy"] == metrics(twin)["val/val/accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_bin_gives_the_lists_accuracy(trained, tmp_path, is_sorted):
    faces = write_faces(tmp_path / "strangers", people=13)
    write_pairs(tmp_path / "ours.txt", [i < 21 if is_sorted else i % 4 < 2 for i in range(43)])
    listed = f"data.val_root={faces}", f"data.pairs={tmp_path / 'ours.txt'}"
    packed = pack(tmp_path / "packed", *listed)
    settings = f"checkpoint={trained}", f"data.bins={packed / 'ours.bin'}", f"output_dir={tmp_path / 'eval'}"
    assert main(["eval", *settings, *listed]) == 0
    scores = metrics(tmp_path / "eval")
    assert scores["val/accuracy_std"] > 0
    for name in ("accuracy", "accuracy_std", "threshold"):
        assert scores[f"val/ours/{name}"] == pytest.approx(scores[f"val/{name}"], abs=1e-6)


def test_a_packed_set_can_be_packed_again(faces, tmp_path):
    first = pack(tmp_path / "first", f"data.root={faces}")
    assert records(pack(tmp_path / "second", f"data.root={first}")) == records(first)
