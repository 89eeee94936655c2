"""Training on photos that stay files until they reach the device, and on mixed ones."""

import shutil

import numpy as np
import pytest
import torch
from lightning import Trainer
from PIL import Image

from fulgurite import MixedLabels
from fulgurite.data import EncodedImages
from fulgurite.data.images import nvjpeg
from fulgurite.recipes import UserError
from fulgurite.recipes.classify.recipe import assemble
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.data.loading.encoded import gpu_decodes_most
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.inference.network import Network

from ...support import needs_gpu
from ..inference.models import save_checkpoint
from ..running import checkpoint, metrics, refusal
from .test_recipe import NAMES, TINY, evaluate, train, write_photos

pytestmark = pytest.mark.usefixtures("cwd")


def write_jpegs(folder, **options):
    for path in list(write_photos(folder, **options).glob("*/*.png")):
        Image.open(path).save(path.with_suffix(".jpg"))
        path.unlink()
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_jpegs(tmp_path_factory.mktemp("photos"))


def parts_of(root, *overrides):
    plan = planning.plan("train", [*TINY, f"data.root={root}", "data.decode=device", *overrides])
    return plan, assemble(plan, Trainer(accelerator="cpu", logger=False))


def test_training_gets_whole_photos_with_their_labels(photos):
    data = parts_of(photos)[1].data
    loader, files = data.train_dataloader(), data.train_set.files
    for indices, (images, labels) in zip(loader.batches, loader, strict=True):
        assert isinstance(images, EncodedImages) and labels.tolist() == files.labels[indices].tolist()
        assert images.sizes.tolist() == [list(Image.open(files.path(i)).size[::-1]) for i in indices]


@pytest.mark.parametrize("settings", ["augment=photo", "data.oversample=1", "augment=flip data.fit=pad"])
def test_validation_sees_the_pixels_that_predict_does(settings, photos):
    plan, parts = parts_of(photos, *settings.split())
    save_checkpoint("a.ckpt", plan, parts.class_names, backbone=parts.task.backbone, head=parts.task.head)
    network = Network(planning.plan("predict", ["checkpoint=a.ckpt"]))
    images, _ = next(iter(parts.data.val_dataloader()))
    augment = parts.callbacks[0].augment
    torch.testing.assert_close(augment.eval()(images), network.augment(images), rtol=0, atol=1e-5)
    assert augment.train()(next(iter(parts.data.train_dataloader()))[0]).shape == (8, 3, 13, 11)


def test_the_next_photo_stands_in_for_an_unreadable_one_up_to_one_in_a_hundred(cwd):
    data = parts_of(write_jpegs(cwd / "set", names=NAMES[:2], photos=60, size=(9, 9)))[1].data
    loader, files = data.train_dataloader(), data.train_set.files
    first, second = sorted(next(iter(loader.batches)))[:2]
    shutil.copy(__file__, files.path(first))
    assert {len(images) for images, _ in loader} == {8} and data.unreadable == [files.path(first)]
    shutil.copy(__file__, files.path(second))
    with pytest.raises(UserError, match="Over 1%"):
        list(loader)


def test_by_default_a_cameras_large_photos_are_left_to_the_workers(cwd, monkeypatch):
    monkeypatch.setattr(nvjpeg, "is_available", lambda: True)
    root = write_jpegs(cwd / "set", names=NAMES[:2], photos=1, size=(16, 16))
    assert gpu_decodes_most(find_images(root))
    for path in root.glob("*/*"):
        path.write_bytes(path.read_bytes() + bytes(2**19))
    assert not gpu_decodes_most(find_images(root))


def test_what_is_no_file_is_decoded_as_before():
    line = ["recipe=classify", "data.decode=device"]
    assemble(plan := planning.plan("train", line), Trainer(accelerator="cpu", logger=False))
    assert plan.config["data"]["decode"] == "workers"


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_mixed_and_balanced_run_resumes_exactly(workers, photos, cwd):
    line = "data.decode=device", "schedule=constant", "augment.cutmix=1", "data.balance=sampling"
    unbroken = train(photos, cwd / "unbroken", *line)
    stopped = train(photos, cwd / "stopped", *line, "trainer.max_steps=2", f"data.num_workers={workers}")
    assert main(["train", f"resume={stopped}", "trainer.max_steps=-1"]) == 0
    states = (checkpoint(folder)["state_dict"] for folder in (stopped, unbroken))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert evaluate(stopped, cwd / "again") == metrics(stopped, "val/")


@pytest.mark.parametrize(
    "choice",
    [
        "data.balance=weights",
        "loss=svm",
        "margin=arcface",
        "data.multi_label=true",
        "data.multi_label=true loss=svm",
    ],
)
def test_a_mixed_image_costs_its_share_of_each_label(choice, photos, monkeypatch):
    task = parts_of(photos, "augment.mixup=1", *choice.split())[1].task.eval()
    monkeypatch.setattr(task, "is_logging_step", lambda: False)
    task.on_fit_start()
    images, (first, second), share = torch.randn(3, 3, 13, 11), torch.randint(7, (2, 3)), torch.rand(3)

    def alone(labels):
        return torch.stack([task.training_step((images[[i]], labels[[i]]))["loss"] for i in range(3)])

    mixed = task.training_step((images, MixedLabels(first, second, share)))["loss"]
    torch.testing.assert_close(mixed, (share * alone(first) + (1 - share) * alone(second)).mean())


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("data.decode=device data.fit=pad", "crops from the whole photo"),
        ("++augment.views=2", "augment.views"),
    ],
)
def test_a_setting_that_does_not_suit_is_refused(mistake, words, photos, capsys):
    assert words in refusal(capsys, "train", *TINY, f"data.root={photos}", *mistake.split())


@needs_gpu
@pytest.mark.slow
def test_a_gpu_decodes_jpegs_by_default_and_resumes(cwd):
    root = write_jpegs(cwd / "set", photos=10, size=(150, 200))
    line = [
        "trainer=gpu",
        "data.image_size=128",
        "data.num_workers=2",
        "augment.mixup=0.2",
        "optimizer.lr=1e-3",
    ]
    folder = train(root, cwd / "run", *line, "trainer.max_epochs=8", "trainer.max_steps=10")
    assert checkpoint(folder)["fulgurite"]["settings"]["values"]["data.decode"] == "device"
    assert main(["train", f"resume={folder}", "trainer.max_steps=-1"]) == 0
    assert metrics(folder)["val/accuracy"] > 0.5 and np.isfinite(metrics(folder)["train/loss"])
