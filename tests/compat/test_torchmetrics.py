from typing import ClassVar

import pytest
import torch
from torchmetrics.utilities import dim_zero_cat

from fulgurite._compat.torchmetrics import GatheredMetric


class Rows(GatheredMetric):
    _state_dtypes: ClassVar = {"rows": torch.int16}
    _vectors = ("rows",)

    def update(self, rows):
        self.rows.append(torch.tensor(rows, dtype=torch.int16))

    def compute(self):
        rows = dim_zero_cat(self.rows)
        if len(rows) > 2:
            raise ValueError("too many")
        return {"rows": rows}


def with_a_second_rank(sent):
    def gather(own, group):
        sent.append(own)
        return [own, torch.tensor([9], dtype=torch.int16)]

    return Rows(dist_sync_fn=gather, distributed_available_fn=lambda: True)


def test_a_vector_of_one_entry_is_not_squeezed():
    metric = Rows()
    metric.update([5])
    assert metric.compute()["rows"].shape == (1,)


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_a_rank_without_rows_sends_the_states_dtype():
    metric = with_a_second_rank(sent := [])
    assert metric.compute()["rows"].tolist() == [9]
    assert [(own.dtype, len(own)) for own in sent] == [(torch.int16, 0)]


def test_a_refused_compute_gives_the_rank_its_own_rows_back():
    metric = with_a_second_rank([])
    metric.update([1, 2])
    with pytest.raises(ValueError, match="too many"):
        metric.compute()
    assert dim_zero_cat(metric.rows).tolist() == [1, 2]
