import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fulgurite import RetrievalMetrics
from fulgurite.metrics import retrieval, searches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def by_sorting(queries, gallery):
    """Of ``(vector, label, camera)`` rows: each answerable query's first rank and average precision."""
    results = []
    for vector, label, camera in queries:
        ranked = [
            (vector @ v, int(name == label)) for v, name, seen in gallery if (name, seen) != (label, camera)
        ]
        if any(match for _, match in ranked):
            scores, matches = zip(*sorted(ranked, key=lambda item: (-item[0], item[1])), strict=True)
            results.append((matches.index(1) + 1, average_precision_score(matches, scores)))
    return results


def reference(embeddings, labels, is_query=None, cameras=None):
    vectors = (embeddings.double() / embeddings.double().norm(dim=1, keepdim=True)).numpy()
    cameras = range(len(labels)) if cameras is None else cameras.tolist()
    rows = list(zip(vectors, labels.tolist(), cameras, strict=True))
    queries, gallery = (
        [row for i, row in enumerate(rows) if row[1] >= 0 and (is_query is None or is_query[i] == wanted)]
        for wanted in (True, False)
    )
    first, precision = np.array(by_sorting(queries, gallery)).T
    result = {"map": precision.mean(), "num_queries": len(first)}
    result |= {f"rank_{k}": (first <= k).mean() for k in (1, 5, 10)}
    return {name: torch.tensor(value, dtype=torch.float32) for name, value in result.items()}


def make_search(count, seed=0):
    """Embeddings, labels with junk, query flags and cameras."""
    generator = torch.Generator().manual_seed(seed)
    labels, cameras = (torch.randint(low, 4, (count,), generator=generator) for low in (-1, 1))
    embeddings = 5 * torch.randn(count, 6, generator=generator) + 3 * labels[:, None]
    return embeddings, labels, torch.arange(count) % 3 == 0, cameras


@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 17), st.integers(1, 60))
def test_ranks_match_a_sort_with_ties_and_in_any_chunks(seed, queries, gallery, chunk):
    table = torch.randint(-1, 2, (queries + gallery, 5), generator=torch.Generator().manual_seed(seed))
    columns = table[:, 2:].float(), table[:, 0], table[:, 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(searches, "_CHUNK_SCORES", chunk)
        found = retrieval.rank_matches([c[:queries] for c in columns], [c[queries:] for c in columns])
    rows = list(zip(*(column.numpy() for column in columns), strict=True))
    expected = np.array(by_sorting(rows[:queries], rows[queries:])).reshape(-1, 2)
    np.testing.assert_allclose(np.stack(found, 1), expected, atol=1e-6)


def test_a_search_worked_by_hand():
    metric = RetrievalMetrics(ranks=(1, 2))
    metric.update(torch.tensor([[1.0, 0], [0, 1]]), [7, 9], True, cameras=[0, 0])  # 9 has no match
    gallery = torch.tensor([[1, rise] for rise in (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)])
    metric.update(gallery, [7, -1, 3, 7, 3, 7], False, cameras=[0, 1, 0, 1, 1, 2])
    found = {name: value.item() for name, value in metric.compute().items()}
    assert found == {"map": (1 / 2 + 2 / 4) / 2, "rank_1": 0, "rank_2": 1, "num_queries": 1}


@pytest.mark.parametrize("has_cameras", [True, False])
@pytest.mark.parametrize("has_queries", [True, False])
def test_batches_give_the_reference_on_the_device_and_under_autocast(has_queries, has_cameras):
    embeddings, labels, is_query, cameras = make_search(50)
    columns = (
        embeddings.bfloat16(),
        labels,
        is_query if has_queries else None,
        cameras if has_cameras else None,
    )
    metric = RetrievalMetrics().to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        for part in torch.randperm(50).split([0, 20, 1, 29]):
            metric.update(*(None if column is None else column[part].to(DEVICE) for column in columns))
        result = metric.compute()
    assert_close(result, reference(*columns), check_device=False)
    assert {value.device.type for value in result.values()} == {DEVICE}


def test_index_drops_repeats_and_counts_queries_and_gallery_apart():
    search = embeddings, labels, is_query, cameras = make_search(50)
    metric = RetrievalMetrics()
    for wanted in (True, False, True):
        part = is_query == wanted
        metric.update(embeddings[part], labels[part], wanted, cameras[part], torch.arange(part.sum()))
    assert_close(metric.compute(), reference(*search))


def test_a_reused_buffer_does_not_change_what_was_added():
    search, metric = make_search(30), RetrievalMetrics()
    expected = metric(*search)
    for column in search:
        column.zero_()
    assert_close(metric.compute(), expected)


def test_no_tensor_holds_all_the_scores(monkeypatch):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(searches, "_CHUNK_SCORES", 10_000)
    metric = RetrievalMetrics()
    metric.update(*make_search(500)[:2])
    with Sizes():
        metric.compute()
    assert 5000 < max(sizes) <= 10_000


@pytest.mark.parametrize("is_query", [True, False])
def test_no_match_gives_nan_and_says_why(is_query):
    metric = RetrievalMetrics()
    metric(*make_search(9)[:2], is_query)
    with pytest.warns(UserWarning, match="no query has a match"):
        result = metric.compute()
    assert result.pop("num_queries") == 0 and all(value.isnan() for value in result.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(6), [0]), r"shape \[N, D\]"),
        ((torch.ones(2, 5), [0, 1]), "5 columns, but earlier ones had 6"),
        ((torch.full((2, 6), torch.nan), [0, 1]), "2 of 2 embeddings are NaN"),
        ((torch.ones(2, 6), [0.0, 1.0]), "labels must be 2 integers"),
        ((torch.ones(2, 6), [0, 1], [2, 3]), "cameras="),
        ((torch.ones(2, 6), [0, 1], True, [0]), "cameras must be 2 integers"),
    ],
)
def test_a_bad_update_is_named_and_loses_nothing(arguments, message):
    metric = RetrievalMetrics()
    expected = metric(*make_search(30))
    with pytest.raises(ValueError, match=message):
        metric.update(*arguments)
    assert_close(metric.compute(), expected)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({}, "all or none"),
        ({"index": [2, 3], "cameras": [0, 1]}, "cameras"),
        ({"index": [1, 0]}, "whole set"),
    ],
)
def test_partial_columns_and_a_per_batch_index_are_refused(second, message):
    metric = RetrievalMetrics()
    metric.update(torch.ones(2, 3), [0, 1], index=[0, 1])
    metric.update(torch.ones(2, 3), [0, 1], **second)
    with pytest.raises(ValueError, match=message):
        metric.compute()


@pytest.mark.parametrize("ranks", [0, (1, 2.5)])
def test_ranks_are_whole_numbers_from_1(ranks):
    with pytest.raises(ValueError, match="from 1 up"):
        RetrievalMetrics(ranks)


def check_on_ranks(rank):
    """Run by each of two ranks, in the distributed test of the callbacks, to share its processes."""
    search = make_search(41)
    expected = reference(*search)
    padded = torch.arange(44)[rank::2] % 41
    for share in (padded, *(torch.arange(41).split(sizes)[rank] for sizes in ([30, 11], [41, 0], [0, 41]))):
        metric = RetrievalMetrics().to(torch.bfloat16)  # as a "bf16-true" Trainer does
        for part in share.split(16) if len(share) else ():
            metric.update(*(column[part] for column in search), index=part if share is padded else None)
        for _ in range(2):
            assert_close(metric.compute(), expected)
