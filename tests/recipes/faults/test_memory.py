import gc
import re

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite.recipes.cli import main
from fulgurite.recipes.training.task import Task

from .jobs import RECIPES, job

SIDE, FEW, MANY = 128, 500, 5000


def look_alikes(root, count):
    """Twenty folders, which every recipe reads as its classes, and the detector's proposals."""
    photo = root.with_suffix(".jpg")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(photo)
    for number in range(count):
        (root / f"{number % 20}").mkdir(parents=True, exist_ok=True)
        (root / f"{number % 20}" / f"{number}.jpg").write_bytes(photo.read_bytes() + b"%d" % number)
    boxes = np.array([[0, 0, 60, 90], [30, 20, 127, 127]], np.uint16)
    np.savez(root / "proposals.npz", **{str(number): boxes for number in range(count)})
    return root


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_ten_times_the_images_cost_a_fraction_of_their_pixels(recipe, line, cwd):
    own = [f"data.image_size=[{SIDE},{SIDE}]"]
    if recipe == "wsddn":  # which ends with a pass over all its photos
        own = ["student.share=0", "test.flip=false", "data.batch_size=32"]
    peaks = {}
    for count in (FEW, MANY):
        data = (f"data.root={look_alikes(cwd / f'set{count}', count)}", "data.cache_gib=0", *own)
        brief = ("trainer.max_epochs=1", "trainer.limit_train_batches=3", "data.holdout=0.1")
        status, output = job(line(recipe, cwd / f"run{count}", *data, *brief), at="end", do="print peak")
        assert status == 0, output
        peaks[count] = 1024 * int(re.search(r"peak: (\d+) KiB", output)[1])
    assert (peaks[MANY] - peaks[FEW]) / (MANY - FEW) < 3 * SIDE**2 / 4


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_tensor_and_next_to_no_object_outlives_its_epoch(recipe, line, folder, monkeypatch):
    counts = {}

    def count(task):
        if task.current_epoch in (2, 7, 10, 15):
            gc.collect()
            kinds = [type(each) for each in gc.get_objects()]
            counts[task.current_epoch] = (sum(issubclass(kind, torch.Tensor) for kind in kinds), len(kinds))

    monkeypatch.setattr(Task, "on_train_epoch_start", count)
    assert main(line(recipe, folder, "trainer.max_epochs=16", "data.cache_gib=0")) == 0
    for early, late in ((2, 7), (10, 15)):  # the detector's two stages
        assert counts[late][0] <= counts[early][0]
        assert counts[late][1] - counts[early][1] < 15  # one for each step would be as many
