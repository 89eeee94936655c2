import copy

import pytest
import torch

from .twins import ADAMW, SGD, Twins


def model_of(twins):
    return torch.nn.ModuleList([twins.body, torch.nn.Sequential(twins.head)])


def assign_none(twins):
    for parameter in model_of(twins).parameters():
        parameter.grad = None


def delete(twins):
    for parameter in model_of(twins).parameters():
        del parameter.grad


def assign_none_by_groups(twins):
    for group in twins.optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


WAYS = {
    "module": lambda twins: model_of(twins).zero_grad(),
    "module, to zero": lambda twins: model_of(twins).zero_grad(set_to_none=False),
    "module, compiled": lambda twins: torch.compile(lambda x: x.zero_grad(), backend="eager")(
        model_of(twins)
    ),
    "each module": lambda twins: (twins.head.zero_grad(), twins.body.zero_grad()),
    "optimizer": lambda twins: twins.optimizer.zero_grad(),
    "optimizer, to zero": lambda twins: twins.optimizer.zero_grad(set_to_none=False),
    "assignment": assign_none,
    "assignment by groups": assign_none_by_groups,
    "del": delete,
}


@pytest.mark.parametrize("kind", [SGD, ADAMW], ids=["sgd", "adamw"])
@pytest.mark.parametrize("drop", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("then_step", [False, True])
def test_a_dropped_backward_pass_leaves_no_trace(kind, drop, then_step):
    twins = Twins(torch.device("cpu"), kind, classes=9)
    (twins.loss(twins.batch()) * torch.nan).backward()
    drop(twins)
    if then_step:
        twins.optimizer.step()
        assert torch.equal(twins.head.centers.double(), twins.start)
    twins.train(2)
    twins.assert_equal()


def test_dropping_other_gradients_keeps_the_centres(device):
    twins, other = Twins(device, classes=9), Twins(device, classes=9)
    twins.loss(batch := twins.batch()).backward()
    twins.twin_loss(batch).backward()
    for module in (twins.body, twins.twin_body, other.head, copy.deepcopy(twins.head)):
        module.zero_grad()
    twins.step()
    twins.assert_equal()


def test_torch_is_not_patched_and_looking_at_the_gradient_keeps_it():
    twins = Twins(torch.device("cpu"), classes=9)
    twins.loss(batch := twins.batch()).backward()
    twins.twin_loss(batch).backward()
    assert twins.head.centers.grad is None and not hasattr(torch.nn.Module.zero_grad, "__wrapped__")
    torch.nn.utils.clip_grad_norm_(model_of(twins).parameters(), 1e9)
    twins.step()
    twins.assert_equal()


def test_a_pending_gradient_adds_no_parameter_and_leaves_no_subclass():
    twins = Twins(torch.device("cpu"), classes=9)
    twins.loss(twins.batch()).backward()
    assert [name for name, _ in twins.head.named_parameters()] == ["centers"]
    assert type(copy.deepcopy(twins.head).centers) is torch.nn.Parameter
    twins.optimizer.step()
    assert type(twins.head.centers) is torch.nn.Parameter
