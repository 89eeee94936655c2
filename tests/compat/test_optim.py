import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fulgurite import CenterSGD, MarginSoftmaxLoss


@pytest.fixture
def optimizer():
    return CenterSGD(MarginSoftmaxLoss(5, 3), lr=0.1)


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_every_kind_of_hook_sees_a_step_once(optimizer, register):
    seen = []
    with register(optimizer, lambda stepped, *_: seen.append(stepped)):
        assert optimizer.step(lambda: 3) == 3
    assert seen == [optimizer]


def test_a_profiler_sees_a_step(optimizer):
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.function_events].count("Optimizer.step#CenterSGD.step") == 1


def test_an_unwatched_step_leaves_no_mark(optimizer, monkeypatch):
    monkeypatch.delattr(torch.autograd.profiler, "record_function")
    assert optimizer.step(lambda: 3) == 3
