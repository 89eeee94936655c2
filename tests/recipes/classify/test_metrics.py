import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.recipes.classify import plots
from fulgurite.recipes.classify.metrics import Predictions, accuracies
from fulgurite.recipes.data.loading.image_sets import CachedImages, StreamedImages
from fulgurite.recipes.data.sources.files import ImageFiles


def predictions_of(labels, ranked, gaps=None):
    return Predictions(
        torch.arange(len(labels)), labels, ranked, torch.rand(len(labels)) if gaps is None else gaps
    )


@given(st.integers(2, 45), st.integers(1, 70))
def test_metrics_and_counts_match_plain_loops(classes, images):
    generator = torch.Generator().manual_seed(classes * images)
    labels = torch.randint(classes, (images,), generator=generator)
    ranked = torch.rand(images, classes, generator=generator).topk(min(5, classes)).indices
    rows = list(zip(labels.tolist(), ranked.tolist(), strict=True))
    recalls = [
        sum(top[0] == one for label, top in rows if label == one) / size
        for one, size in Counter(labels.tolist()).items()
    ]
    expected = {
        "accuracy": sum(top[0] == label for label, top in rows) / images,
        "balanced_accuracy": sum(recalls) / len(recalls),
    }
    if classes > 5:
        expected["top5_accuracy"] = sum(label in top for label, top in rows) / images
    assert accuracies(predictions_of(labels, ranked), classes) == pytest.approx(expected)

    shown, counts = plots.confusions(predictions_of(labels, ranked))
    pairs = Counter((label, top[0] if top[0] in shown else None) for label, top in rows)
    assert counts.tolist() == [[pairs[label, guess] for guess in [*shown, None]] for label in shown]


def test_a_hundred_thousand_classes_give_a_small_matrix_of_the_worst():
    classes = 100_000
    labels = torch.cat([torch.arange(classes), torch.full((9,), 77_777)])
    guesses = torch.cat([torch.arange(classes) // 2 * 2, torch.full((9,), 99_999)])
    predictions = predictions_of(labels, guesses[:, None])
    assert accuracies(predictions, classes)["balanced_accuracy"] == pytest.approx(0.5)
    shown, counts = plots.confusions(predictions)
    assert len(shown) == 30 and counts[shown.index(77_777), shown.index(99_999)] == 9
    names = [f"$\\bad{{ 猫 \udcff {'long' * 50} ${label}" for label in range(classes)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph|constrained_layout")
        assert max(plots.confusion_matrix(predictions, names).size) < 1600


def test_the_worst_mistakes_come_first(monkeypatch):
    monkeypatch.setattr(plots, "captioned_sheet", lambda *arguments, columns: arguments)
    images = CachedImages(
        torch.arange(4, dtype=torch.uint8).view(4, 1, 1, 1).expand(4, 5, 3, 3), torch.arange(4)
    )
    predictions = predictions_of(
        torch.tensor([0, 1, 1, 0]), torch.tensor([[1], [1], [0], [1]]), torch.tensor([0.5, 0, 2, 1])
    )
    title, tiles, captions = plots.worst_mistakes(predictions, ["cat", "dog"], images, list("abcd"))
    assert title == "Wrong on 3 of 4 images"
    assert [tile.max() for tile in tiles] == [2, 3, 0]
    assert captions[0] == ["true: dog", "pred: cat", "c"]


def test_no_mistakes_give_a_title_alone(tmp_path):
    cached = CachedImages(torch.zeros(1, 5, 3, 3, dtype=torch.uint8), torch.arange(1))
    streamed = StreamedImages(ImageFiles(tmp_path, [("a.png", "cat")]), (5, 3), "crop", torch.arange(1), 0)
    predictions = predictions_of(torch.tensor([0]), torch.tensor([[0, 1]]))
    for images in (cached, streamed):
        assert plots.worst_mistakes(predictions, ["cat", "dog"], images, ["a.png"]).height < 50
