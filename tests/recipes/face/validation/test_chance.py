import itertools

import pytest
import torch

from fulgurite.recipes.face.metrics import Scorer
from fulgurite.recipes.face.validation.retrieval import Side, chances
from fulgurite.recipes.face.verification import Verification


def test_chance_in_a_search_is_the_mean_over_every_order_of_the_gallery():
    gallery = Side(torch.arange(6), torch.tensor([0, 0, 0, 1, 1, 2]), torch.tensor([0, 1, 1, 2, 2, 3]))
    query = Side(torch.arange(1), torch.tensor([0]), torch.tensor([0]))  # the first image is not ranked
    places = list(itertools.combinations(range(1, 6), 2))
    found = chances(query, gallery, [1, 3, 9])
    assert found["map"].level == pytest.approx(sum(1 / a + 2 / b for a, b in places) / 2 / len(places))
    for k in (1, 3, 9):
        assert found[f"recall_at_{k}"].level == pytest.approx(sum(a <= k for a, _ in places) / len(places))


def test_an_accuracy_that_only_reflects_a_lopsided_list_is_called_chance():
    embeddings = torch.nn.functional.normalize(torch.randn(600, 8, generator=torch.manual_seed(0)))
    listed = Verification([], None, torch.arange(600).view(300, 2), torch.arange(300) % 8 == 0)
    report = Scorer(fars=[0.1], max_images=2)(embeddings, listed)
    assert report.metrics["accuracy"] > 0.85 and "no better than chance, 0.8733" in report.lines[0]
