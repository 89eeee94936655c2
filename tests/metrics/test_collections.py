"""A ``MetricCollection`` lets metrics of equal states share them."""

import itertools

import pytest
from torch.testing import assert_close
from torchmetrics import MetricCollection

from fulgurite import CorLoc, RetrievalMetrics, TARAtFAR, VerificationAccuracy, VOCAveragePrecision

from .test_detections import make_images
from .test_retrieval import make_search
from .test_verification_accuracy import make_pairs

KINDS = {
    "pairs": (lambda: {"a": VerificationAccuracy(), "b": TARAtFAR(), "c": TARAtFAR(0.3)}, make_pairs),
    "detections": (lambda: {"a": VOCAveragePrecision(3), "b": CorLoc(3)}, make_images),
    "retrieval": (lambda: {"a": RetrievalMetrics(), "b": RetrievalMetrics(2)}, make_search),
}


@pytest.mark.parametrize("groups", [True, False, [["a", "b"]]], ids=["found", "none", "given"])
@pytest.mark.parametrize(("make", "make_batch"), KINDS.values(), ids=KINDS)
def test_each_batch_counts_once_in_any_order_of_calls(make, make_batch, groups):
    batches = [make_batch(12, seed) for seed in range(3)]
    for calls in itertools.product(["update", "forward"], repeat=3):
        together, alone = MetricCollection(make(), compute_groups=groups), make()
        for _ in range(2):  # the second epoch starts with the groups of the first
            for call, batch in zip(calls, batches, strict=True):
                getattr(together, call)(*batch)
                for metric in alone.values():
                    metric.update(*batch)
            together.compute()
            for name, metric in together.items():
                assert_close(metric.metric_state, alone[name].metric_state)
                assert_close(metric.compute(), alone[name].compute(), equal_nan=True)
                alone[name].reset()
            together.reset()
