import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.recipes.training.schedule import warmup_then_decay


def rates(count, **settings):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=2.0)
    scheduler, seen = warmup_then_decay(optimizer, **settings), []
    for _ in range(count):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [1, 5 / 3, 4 / 3, 1, 2 / 3, 1 / 3, 0]),
        ("cosine", [1, 1 + 3**0.5 / 2, 1.5, 1, 0.5, 1 - 3**0.5 / 2, 0]),
        ("constant", [1, 2, 2, 2, 2, 2, 2]),
    ],
)
def test_rates_worked_out_on_paper(decay, expected):
    assert rates(7, total_steps=6, steps_per_epoch=2, warmup_epochs=1, decay=decay) == pytest.approx(expected)


def test_a_decay_after_the_warm_up_starts_from_the_full_rate():
    seen = rates(7, total_steps=6, steps_per_epoch=2, warmup_epochs=1, decay_after_warmup=True)
    assert seen == pytest.approx([1, 2, 2, 1.5, 1, 0.5, 0])


@given(st.integers(1, 30), st.integers(0, 30), st.floats(0, 9), st.sampled_from(["linear", "cosine"]))
def test_starting_late_gives_the_tail(total, first, warmup, decay):
    settings = {"total_steps": total, "steps_per_epoch": 3, "warmup_epochs": warmup, "decay": decay}
    whole = rates(first + 5, **settings)
    assert rates(5, first_step=first, **settings) == whole[first:]
    assert all(0 <= rate <= 2 for rate in whole)
