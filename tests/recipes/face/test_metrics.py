import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from fulgurite.recipes.face.metrics import Scorer, choose_images
from fulgurite.recipes.face.plots import ScoreHistogram
from fulgurite.recipes.face.validation.sets import ValidationSet
from fulgurite.recipes.face.verification import Verification


def example(people=7, photos=3, labelled=True):
    identities = torch.arange(people).repeat(photos)
    embeddings = normalize(torch.randn(people, 5)[identities] + torch.randn(people * photos, 5))
    pairs = torch.combinations(torch.arange(len(identities)))[::3]
    same = identities[pairs[:, 0]] == identities[pairs[:, 1]]
    return embeddings, Verification([""] * len(identities), identities if labelled else None, pairs, same)


def test_all_pairs_match_a_loop_and_unsupported_rates_are_said_in_words():
    embeddings, verification = example()
    report = Scorer(fars=[0.025, 1e-3], max_images=99)(embeddings, verification)
    scores = {True: [], False: []}
    for one, other in itertools.combinations(range(21), 2):
        scores[one % 7 == other % 7].append(float(embeddings[one] @ embeddings[other]))
    threshold = sorted(scores[False])[-5]  # 4 of 189 may pass
    assert report.metrics["all_pairs_threshold_at_far_2.5e-2"] == pytest.approx(threshold, abs=1e-6)
    assert report.metrics["all_pairs_tar_at_far_2.5e-2"] == pytest.approx(
        sum(s > threshold for s in scores[True]) / 21
    )
    assert not any("1e-3" in name for name in report.metrics)
    assert report.lines.count("  FAR 1e-3: too few pairs, it takes 1,000 different ones") == 2


def test_a_pair_list_without_identities_has_no_all_pairs_metrics():
    report = Scorer(fars=[0.1], max_images=99)(*example(labelled=False))
    assert set(report.metrics) == {
        "accuracy",
        "accuracy_std",
        "threshold",
        "tar_at_far_1e-1",
        "threshold_at_far_1e-1",
    }


def test_the_cap_and_skipped_images_are_left_out_and_said():
    embeddings, verification = example()
    embeddings[-1] = 0
    lines = Scorer(fars=[0.1], max_images=9)(embeddings, verification).lines
    assert any(line.startswith("All pairs of 9 images out of 20 (verification.max_images)") for line in lines)


@pytest.mark.parametrize(("value", "words"), [(float("nan"), "not finite"), (0.0, "Too few pairs")])
def test_embeddings_that_cannot_be_scored_give_words_and_no_metrics(value, words):
    embeddings, verification = example()
    sets = [ValidationSet("", verification, [])]
    report = Scorer(fars=[0.1], max_images=99).score_sets(sets, [embeddings.fill_(value)])
    assert (report.metrics, report.plots) == ({}, {})
    assert words in report.lines[0]


@given(st.lists(st.integers(2, 60), min_size=2, max_size=9), st.integers(4, 70))
def test_a_capped_choice_has_pairs_of_both_kinds(sizes, count):
    identities = (
        torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))] * 3
    )
    chosen = choose_images(identities, count)
    assert len(chosen.unique()) == len(chosen) == min(count, sum(sizes))
    assert 2 <= len(identities[chosen].unique()) < len(chosen)


def test_the_roc_passes_through_each_threshold():
    scores, same = torch.tensor([1.0, 0.6, 0.3, 0.1, -1.0]), torch.tensor([True, False, True, False, False])
    points = set(zip(*ScoreHistogram.of(scores, same).rates(), strict=True))
    assert points == {(0, 0.5), (1 / 3, 0.5), (1 / 3, 1), (2 / 3, 1), (1, 1)}
