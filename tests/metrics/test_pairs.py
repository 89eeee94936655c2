import pytest
import torch
from torch.testing import assert_close
from torchmetrics import MetricCollection

from fulgurite import TARAtFAR, VerificationAccuracy

from .test_verification_accuracy import make_pairs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=[VerificationAccuracy, TARAtFAR])
def make(request):
    return request.param


def test_batches_add_up_on_the_device_until_reset(make):
    scores, same = make_pairs(103)
    metric = make().to(DEVICE)
    metric.update(*make_pairs(17, seed=1))
    metric.reset()
    for part in torch.arange(103).split([40, 0, 62, 1]):
        metric.update(scores[part].to(DEVICE), same[part].float())
    result = metric.compute()
    assert_close(result, make()(scores, same), check_device=False)
    assert {value.device.type for value in result.values()} == {DEVICE}


def test_index_restores_the_list_and_drops_repeats(make):
    scores, same = make_pairs(103)
    metric = make()
    for part in torch.cat([torch.randperm(103), torch.arange(9)]).split(13):
        metric.update(scores[part].to(DEVICE), same[part], part)
    assert_close(metric.compute(), make()(scores, same), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embeddings_are_scored_in_float32(make, dtype):
    first, second = (torch.randn(2, 61, 7) * 9).to(dtype).requires_grad_()
    same, order = make_pairs(61)[1], torch.randperm(61)
    expected = make()(torch.cosine_similarity(first.float(), second.float()), same)
    with torch.autocast("cpu"):
        assert_close(make()(first, second, same), expected)
    assert_close(make()(first[order], second[order], same[order], order), expected)
    assert_close(make()(first[order], second[order], same[order], index=order), expected)


def test_a_reused_buffer_does_not_change_what_was_added(make):
    scores, same = make_pairs(50)
    metric = make()
    expected = metric(scores, same)
    scores.zero_(), same.zero_()
    assert_close(metric.compute(), expected)


def test_both_work_in_one_collection():
    scores, same = make_pairs(90)
    both = MetricCollection({"folds": VerificationAccuracy(), "roc": TARAtFAR()})
    for part in torch.randperm(90).split(30):
        both.update(scores[part], same[part], index=part)
    result = both.compute()
    assert result["folds_accuracy"] == VerificationAccuracy()(scores, same)["accuracy"]
    assert_close(result["roc_tar"], TARAtFAR()(scores, same)["tar"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.1, float("nan")], [0, 1]), "1 of 2 scores are NaN"),
        (([0.1, float("inf")], [0, 1]), "infinite"),
        (([0.1, 0.2], [0, 1, 1]), r"\[2\] and \[3\]"),
        (([[0.1], [0.2]], [0, 1]), r"\[2, 1\] and \[2\]"),
        (([[0.1], [0.2]], [[0.0], [1.0]], [0, 1]), "embeddings"),
        (([True, False], [0.1, 0.2]), "swapped"),
        (([0.1, 0.2], [-1, 1]), "holds -1"),
        (([0.1, 0.2], [0, 1], [0]), "index must be 2 integers"),
        (([0.1, 0.2], [0, 1], [0.0, 1.0]), "index must be 2 integers"),
        (([0.1, 0.2], [0, 1], [0, 1], [0, 1]), "update takes"),
        ((torch.ones(2, 3), torch.ones(2, 4), [0, 1]), r"\[2, 3\].*\[2, 4\]"),
    ],
)
def test_a_bad_update_is_named_and_loses_nothing(make, arguments, message):
    metric = make()
    expected = metric(*make_pairs(30))
    with pytest.raises((TypeError, ValueError), match=message):
        metric(*arguments)
    assert_close(metric.compute(), expected)


@pytest.mark.parametrize(("index", "message"), [(None, "all or none"), (torch.arange(20), "whole list")])
def test_refuses_a_partial_or_per_batch_index(make, index, message):
    metric = make()
    metric.update(*make_pairs(20), torch.arange(20))
    metric.update(*make_pairs(20, seed=1), index)
    with pytest.raises(ValueError, match=message):
        metric.compute()


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_refuses_to_compute_nothing_and_stays_usable(make):
    metric = make()
    with pytest.raises(ValueError, match="no pairs"):
        metric.compute()
    scores, same = make_pairs(30)
    metric.update(scores.to(DEVICE), same)
    assert_close(metric.compute(), make()(scores, same), check_device=False)


def check_on_ranks(rank):
    """Run by each of two ranks, in the distributed test of the callbacks, to share its processes."""
    scores, same = make_pairs(101)
    padded = torch.arange(102) % 101
    shares = [
        (padded[rank::2], True),
        (torch.arange(101).split([70, 31])[rank], False),
        (torch.arange(101).split([101, 0])[rank], False),
        (torch.arange(101).split([0, 101])[rank], True),
    ]
    for make in (VerificationAccuracy, TARAtFAR):
        for share, indexed in shares:
            metric = make().to(torch.bfloat16)  # as a "bf16-true" Trainer does
            for part in share.split(16) if len(share) else ():
                metric.update(scores[part], same[part], part if indexed else None)
            assert_close(metric.compute(), make()(scores, same))

        metric = make()  # an error leaves it usable, and a later compute sees one rank's new pairs
        for stop, part in ((1, slice(1)), (50, slice(1, 50)), (101, slice(50, 101))):
            if rank == 0:
                metric.update(scores[part], same[part])
            if stop == 1:
                with pytest.raises(ValueError, match="pair"):
                    metric.compute()
            else:
                assert_close(metric.compute(), make()(scores[:stop], same[:stop]))
