import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from fulgurite.recipes import Classifier, UserError
from fulgurite.recipes.backbones import SmallConvNet
from fulgurite.recipes.classify.heads import build_head
from fulgurite.recipes.config import planning

from ..running import refusal
from .models import answers, noise, run, save_checkpoint, settled
from .test_export import docs_example, docs_examples, write_photos
from .test_predict import stopped_after_a_batch, table

CLASSES = ["=1+1", "cat, tabby", "dog", "猫"]
TINY = ("recipe=classify", "data.root=x", "backbone=small", "backbone.width=4", "data.image_size=[14,21]")


@pytest.fixture
def photos(cwd):
    for number, shape in enumerate([(30, 50, 3), (41, 23, 3), (16, 24, 3)]):
        Image.fromarray(noise(*shape)).save(f"{number}.png")
    return sorted(cwd.glob("*.png"))


def classifier(*overrides):
    """Save a checkpoint, and give its logits of normalised images."""
    plan = planning.plan("train", [*TINY, "augment.mean=[0.4,0.5,0.6]", "augment.std=0.25", *overrides])
    backbone, head = settled(SmallConvNet(image_size=(14, 21), width=4), (14, 21)), build_head(plan, 4)
    save_checkpoint("a.ckpt", plan, CLASSES, backbone=backbone, head=head)
    return lambda images: head.logits(backbone(images)).detach()


def prepared(
    photos, fit_size=(16, 24), size=(14, 21), mean=(102, 127.5, 153), std=(63.75,) * 3, antialias=True
):
    crops = [ImageOps.fit(Image.open(file), fit_size[::-1], Image.Resampling.BILINEAR) for file in photos]
    pixels = torch.from_numpy((np.stack(crops) - mean) / std).float().permute(0, 3, 1, 2)
    return F.interpolate(pixels, size, mode="bilinear", antialias=antialias)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "top", "count"), [("cross_entropy", "null", 4), ("svm", 2, 2), ("margin", 1, 1)]
)
def test_predict_lists_the_best_classes(photos, cwd, loss, top, count):
    logits = classifier(f"loss={loss}")(prepared(photos))
    about = run("predict", "a.ckpt", cwd / "out", "input=.", f"top={top}", "data.batch_size=2")
    header, *rows = table(cwd / "out/classes.csv")
    best = (logits if loss == "svm" else logits.softmax(1)).topk(count)
    names = ["'=1+1", *CLASSES[1:]]
    assert header[:5] == ["file", "class", "score", "class_2", "score_2"][: 1 + 2 * count]
    assert [row[0] for row in rows] == ["0.png", "1.png", "2.png"]
    assert [row[1::2] for row in rows] == [[names[label] for label in row] for row in best.indices]
    np.testing.assert_allclose(np.float32([row[2::2] for row in rows]), best.values, atol=1e-4)
    assert about["score"] == ("margin" if loss == "svm" else "probability")


@pytest.mark.slow
@pytest.mark.parametrize(
    "image_sizes",
    [
        "data.fit=crop",
        "augment.antialias=false",
        "data.fit=pad augment=none data.image_size=[19,18] augment.size=[14,21]",
    ],
)
def test_the_manuals_example_repeats_predict(image_sizes, cwd):
    classifier("loss=svm", *image_sizes.split())
    write_photos()
    run("export", "a.ckpt", cwd / "deployed")
    run("predict", "a.ckpt", cwd / "out", "input=.")
    logits = np.float32([row[2::2] for row in table(cwd / "out/classes.csv")[1:]])
    outputs = -np.sort(-docs_example("export.md")["outputs"])
    np.testing.assert_allclose(outputs, logits, atol=0.03 * abs(logits).max())  # Pillow rounds to 8 bits


def test_the_classifier_scores_any_form_of_image(photos):
    wanted = classifier()(prepared(photos)).softmax(1)
    state = torch.get_rng_state()
    classify = Classifier.load("a.ckpt", "data.batch_size=2", device="cpu")
    assert torch.equal(torch.get_rng_state(), state)
    scores = classify([photos[0], photos[1].read_bytes(), Image.open(photos[2])])
    np.testing.assert_allclose(scores, wanted, atol=1e-4)
    reversed_colors = np.asarray(Image.open(photos[0]))[..., ::-1]
    np.testing.assert_allclose(classify(reversed_colors, bgr=True), scores[0], atol=1e-6)
    assert classify.names(scores) == [CLASSES[label] for label in wanted.argmax(1)]
    assert classify.names(scores[0]) == classify.names(scores)[0] and classify([]).shape == (0, 4)
    with pytest.raises(UserError, match="Cannot classify the image at index 1"):
        classify([photos[0], b"junk"])


def test_the_manuals_classifier_runs(cwd):
    classifier()
    write_photos()
    (cwd / "outputs/RUN").mkdir(parents=True)
    (cwd / "a.ckpt").rename(cwd / "outputs/RUN/last.ckpt")
    (example,) = [code for code in docs_examples("predict.md") if "Classifier" in code]
    exec(example, names := {})
    assert {names["first"], names["second"]} <= set(CLASSES)


def test_the_rows_so_far_are_kept_when_a_signal_comes(photos, monkeypatch):
    classifier()
    kept = stopped_after_a_batch(monkeypatch, "checkpoint=a.ckpt", "input=.")
    assert [row[0] for row in table(kept / "classes.csv")] == ["file", "0.png", "1.png"]


@pytest.mark.parametrize("antialias", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_exported_files_suffice_to_repeat_predict(antialias, photos, cwd):
    classifier("margin=subcenter")
    if not antialias:  # as a checkpoint from before the setting
        content = torch.load("a.ckpt")
        del content["fulgurite"]["settings"]["values"]["augment.antialias"]
        torch.save(content, "a.ckpt")
    about = run("export", "a.ckpt", cwd / "out")
    run("predict", "a.ckpt", cwd / "out", "input=.")
    steps = about["preprocessing"]
    assert (steps["fit"], steps["then"], about["class_names"]) == ("crop", "resize", CLASSES)
    assert steps["antialias"] == antialias
    images = prepared(photos, *(steps[key] for key in ("fit_size", "size", "mean", "std", "antialias")))
    best = torch.from_numpy(answers(cwd / "out", data=images)[0]).softmax(1).topk(4).values
    scores = np.float32([row[2::2] for row in table(cwd / "out/classes.csv")[1:]])
    np.testing.assert_allclose(scores, best, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("predict input=. top=0", "top=0 must be"),
        ("predict input=. landmarks=a.csv", "landmarks= is for face checkpoints"),
        ("export measure=true", "measure= is for face checkpoints"),
    ],
)
def test_mistakes_are_named(cwd, capsys, arguments, words):
    classifier()
    assert words in refusal(capsys, *arguments.split(), "checkpoint=a.ckpt")
