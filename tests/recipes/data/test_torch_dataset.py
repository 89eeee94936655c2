import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.data.loading.torch_dataset import index_dataset
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.data.splits.digests import digests_of
from fulgurite.recipes.errors import UserError

from .. import running
from ..running import checkpoint, metrics, refusal
from . import datasets
from .datasets import Patterns, as_png, as_tensor

pytestmark = pytest.mark.usefixtures("cwd")

PATTERNS = f"dataset._target_={datasets.__name__}.Patterns"
FACE = (*running.TINY, PATTERNS, "+dataset.classes=12")
CLASSIFY = ("recipe=classify", *running.TINY[1:], "data.oversample=1", PATTERNS, "+dataset.classes=6")
CONSTANT = ("schedule=constant", "schedule.warmup_epochs=0")
ITEMS = [Patterns()[index] for index in range(20)]


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch):
    for name in ("confusion_matrix", "worst_mistakes"):
        monkeypatch.setattr(f"fulgurite.recipes.classify.plots.{name}", lambda *_: Image.new("RGB", (1, 1)))


def run(command, folder, *overrides):
    assert main([command, *overrides, f"output_dir={folder}"]) == 0
    return folder


def saved(image):
    image.save(name := f"{np.asarray(image).sum()}.png")
    return name


@pytest.mark.parametrize(
    "form",
    [lambda image: image, np.asarray, as_tensor, as_png, saved, lambda image: Image.open(saved(image))],
)
def test_every_form_of_image_gives_the_same_pixels(form):
    files = index_dataset([(form(image), torch.tensor(label)) for image, label in ITEMS], "dataset", 0)
    assert files.class_names == ["0", "1", "2", "3"] and files.labels.tolist() == Patterns().targets
    for index, (image, _) in enumerate(ITEMS):
        assert np.array_equal(files.read(index, (13, 11), "crop"), image)


def test_targets_and_classes_spare_reading_every_item(monkeypatch):
    monkeypatch.delattr("fulgurite.recipes.data.loading.torch_dataset.map_images")
    files = index_dataset(Patterns(), "dataset", 0)
    assert files.class_names == ["kind z", "kind y", "kind x", "kind w"]
    part = files.select(files.labels > 1)
    assert (part.class_names, part.name(0), part.labels[-1]) == (["kind x", "kind w"], "dataset[10]", 1)


def test_the_items_labels_win_over_the_listed_ones():
    class Relabelled(Patterns):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, "odd" if label % 2 else "even"

    assert index_dataset(Relabelled(), "dataset", 0).class_names == ["even", "odd"]


def test_an_image_folders_items_are_known_as_their_files(faces):
    items = index_dataset(ImageFolder(faces, as_tensor), "dataset", 0)
    assert digests_of(items, 0).tolist() == digests_of(find_images(faces), 0).tolist()


class Shaken(Patterns):
    def __getitem__(self, index):
        return torch.rand(3, 5, 5), self.targets[index]


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ([(2 * as_tensor(image) - 1, label) for image, label in ITEMS], "without normalising"),
        ([{"image": image, "label": label} for image, label in ITEMS], r"a dict, not \(image, label\)"),
        ([(*item, "name") for item in ITEMS], "a tuple of 3"),
        ([(label, image) for image, label in ITEMS], "its label is"),
        ([(image, -1) for image, _ in ITEMS], "its label is -1"),
        ([(image, np.eye(4)[label]) for image, label in ITEMS], "neither a whole number"),
        ([(None, 0)], "a NoneType, not a path"),
        ([("gone.png", 0)], "gone.png: No such file"),
        ([], "is empty"),
        (Shaken(), "random transforms"),
        (datasets.Stream(), "no map-style Dataset"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused(dataset, words):
    with pytest.raises(UserError, match=words):
        index_dataset(dataset, "dataset", 0)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([*CLASSIFY, "data.root=."], "takes the place of data.root"),
        ([*CLASSIFY, "dataset.classes=1"], "only one class"),
        (["recipe=classify", "+dataset.root=cifar"], "Add dataset._target_="),
        (
            ["recipe=classify", "dataset._target_=torchvision.datasets.CIFAR10", "+dataset.root=."],
            "not found",
        ),
        (["recipe=wsddn", PATTERNS], "classify and face"),
    ],
)
def test_mistakes_in_the_settings_are_named(overrides, words, capsys):
    assert words in refusal(capsys, "check", *overrides)


@pytest.mark.parametrize("recipe", ["face", "classify"])
def test_the_demo_preset_is_not_taken(recipe):
    assert "preset" not in planning.plan("train", [f"recipe={recipe}", PATTERNS]).choices


@pytest.mark.parametrize("line", [FACE, CLASSIFY], ids=["face", "classify"])
def test_check_counts_the_items_and_names_a_broken_one(line, cwd):
    run("check", cwd, *line, f"dataset._target_={datasets.__name__}.OneBroken", "dataset.classes=8")
    found = json.loads((cwd / "dataset.json").read_text())
    assert (found["images"], found["classes"]) == (39, 8)
    assert found["problems"] == [
        "dataset[7] cannot be read: it raises OSError: the disk is gone. Replace or remove it."
    ]


def test_preview_shows_the_items(cwd, monkeypatch):
    shown = []
    monkeypatch.setattr(
        "fulgurite.recipes.inspection.preview.captioned_sheet",
        lambda _, tiles, captions, columns: shown.extend(captions[::columns]) or Image.new("RGB", (1, 1)),
    )
    run("preview", cwd, *CLASSIFY)
    assert len(shown) == 8 and all(caption.startswith("class kind") for (caption,) in shown)


@pytest.mark.slow
@pytest.mark.parametrize("line", [FACE, CLASSIFY], ids=["face", "classify"])
def test_a_run_resumes_exactly_and_is_evaluated_on_what_it_held_out(line, cwd, capsys):
    whole = run("train", cwd / "whole", *line, *CONSTANT)
    streamed = ("data.cache_gib=0", "data.num_workers=1")
    cut = run("train", cwd / "cut", *line, *streamed, *CONSTANT, "trainer.max_steps=3")
    assert checkpoint(cut)["global_step"] < checkpoint(whole)["global_step"]
    assert "dataset._target_=" in refusal(capsys, "train", f"resume={cut}")
    assert main(["train", f"resume={cut}", PATTERNS, "trainer.max_steps=-1"]) == 0
    torch.testing.assert_close(checkpoint(cut)["state_dict"], checkpoint(whole)["state_dict"], rtol=0, atol=0)

    on_cpu = (f"checkpoint={whole}", "trainer=cpu", "logger=csv")
    assert metrics(run("eval", cwd / "same", *on_cpu, PATTERNS), "val/") == metrics(whole, "val/") != {}
    capsys.readouterr()
    run(
        "eval", cwd / "other", *on_cpu, PATTERNS, "++dataset.seed=1", f"++dataset.first={12 * (line is FACE)}"
    )
    assert "Holding out" not in capsys.readouterr().out
    run("predict", cwd / "predicted", f"checkpoint={whole}", f"input={saved(ITEMS[0][0])}")


@pytest.mark.parametrize(("seed", "prefix"), [(1, "val/"), (0, "train_set/")])
def test_a_validation_dataset_is_compared_with_the_training_one(seed, prefix, cwd):
    folder = run("train", cwd / "run", *CLASSIFY, f"+val_dataset.seed={seed}", "trainer.max_steps=1")
    assert f"{prefix}accuracy" in metrics(folder) and not (folder / "split.json").exists()


def test_faces_are_verified_on_a_validation_dataset(cwd, capsys):
    run("train", cwd / "run", *FACE, "+val_dataset.first=12", "+val_dataset.classes=3", "trainer.max_steps=1")
    assert "Training on 60 images of 12 identities" in capsys.readouterr().out
    assert "val/accuracy" in metrics(cwd / "run")


@pytest.mark.slow
def test_export_needs_no_dataset_and_takes_no_thresholds_from_the_built_in_faces(cwd, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("fulgurite.recipes.face.commands.export.export_images_model", lambda *_: {})
    run("train", cwd / "run", *FACE, "+val_dataset.first=12", "trainer.max_steps=1")
    run("export", cwd / "out", f"checkpoint={cwd / 'run'}", "trainer=cpu")
    assert json.loads((cwd / "out/model.json").read_text())["thresholds"] == {}
    assert "no validation pairs" in capsys.readouterr().out
