import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from fulgurite import TPIRAtFPIR
from fulgurite.metrics import searches


def make_open_set():
    """20 people of two images each in the gallery, and 150 queries of 60 people."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.cat([torch.arange(40) % 20, torch.arange(150) % 60])
    centres = torch.randn(60, 12, generator=generator)
    return centres[labels] + 0.6 * torch.randn(190, 12, generator=generator), labels, torch.arange(190) >= 40


def reference(embeddings, labels, is_query, fpir):
    unit = normalize(embeddings.double()).numpy()
    scores, asked, enrolled = unit[is_query] @ unit[~is_query].T, labels[is_query].numpy(), labels[~is_query]
    best, is_known = scores.max(1), np.isin(asked, enrolled)
    threshold = min(t for t in best[~is_known] if (best[~is_known] > t).mean() <= fpir)
    return ((enrolled.numpy()[scores.argmax(1)] == asked) & (best > threshold))[is_known].mean(), threshold


def test_it_agrees_with_a_plain_search_in_any_chunks_and_counts_repeats_once(monkeypatch):
    monkeypatch.setattr(searches, "_CHUNK_SCORES", 300)
    images, metric = make_open_set(), TPIRAtFPIR((0.3, 0.05, 0.001))
    for part in (slice(100, None), slice(0, 130)):
        metric.update(*(column[part] for column in images), index=torch.arange(190)[part])
    result = metric.compute()
    expected = [reference(*images, fpir) for fpir in metric.fpirs]
    np.testing.assert_allclose(torch.stack([result["tpir"], result["threshold"]], 1), expected, atol=1e-6)
    assert result["supported"].tolist() == [True, True, False]


def test_a_negative_label_is_a_stranger():
    embeddings, labels, is_query = make_open_set()
    result = TPIRAtFPIR(0.1)(embeddings, labels.where(labels < 20, -1), is_query)
    assert result["tpir"].tolist() == pytest.approx([reference(embeddings, labels, is_query, 0.1)[0]])


def test_a_tie_with_another_person_is_a_miss():
    embeddings = torch.eye(3)[[0, 0, 1, 0, 1, 2]]
    result = TPIRAtFPIR(0.5)(embeddings, torch.tensor([0, 1, 2, 0, 2, 9]), torch.arange(6) >= 3)
    assert result["tpir"].tolist() == [0.5]


@pytest.mark.parametrize("is_query", [[False, True], [True, True], [False, False]])
def test_it_needs_both_kinds_of_query(is_query):
    with pytest.raises(ValueError, match="queries of both kinds"):
        TPIRAtFPIR()(torch.eye(2), torch.zeros(2, dtype=torch.int64), torch.tensor(is_query))


def test_a_percentage_is_refused():
    with pytest.raises(ValueError, match="fpirs must be rates between 0 and 1"):
        TPIRAtFPIR(5)


def check_on_ranks(rank):
    """Run by each of two ranks, in the distributed test of the callbacks, to share its processes."""
    images = make_open_set()
    expected = [reference(*images, fpir) for fpir in (0.3, 0.05)]
    padded = torch.arange(196)[rank::2] % 190
    uneven = (torch.arange(190).split(sizes)[rank] for sizes in ([40, 150], [190, 0], [0, 190]))
    for share in (padded, *uneven):  # in the second, one rank has the gallery and the other the queries
        metric = TPIRAtFPIR((0.3, 0.05)).to(torch.bfloat16)
        for part in share.split(32) if len(share) else ():
            metric.update(*(column[part] for column in images), index=part if share is padded else None)
        result = metric.compute()
        np.testing.assert_allclose(torch.stack([result["tpir"], result["threshold"]], 1), expected, atol=1e-6)
