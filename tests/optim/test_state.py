"""Saved states, and Lightning's fine-tuning, beside torch's own optimizers."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn
from torch.utils.data import DataLoader

from fulgurite import CenterSGD, MarginSoftmaxLoss

from .lightning_user import QUIET
from .twins import ADAMW, SGD

each_kind = pytest.mark.parametrize("kind", [SGD, ADAMW], ids=["sgd", "adamw"])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Recogniser(lightning.LightningModule):
    def __init__(self, kind, plain, neck=True):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.plain, self.backbone = kind, plain, nn.Linear(7, 8)
        self.head, self.neck = MarginSoftmaxLoss(5, 8, scale=4), nn.Linear(8, 8) if neck else nn.Identity()
        nn.init.normal_(self.head.centers)
        self.batches = [(torch.randn(4, 7), torch.arange(4)) for _ in range(2)]

    def training_step(self, batch):
        return self.head(self.neck(self.backbone(batch[0])), batch[1])

    def others(self):
        return [p for p in self.parameters() if p.requires_grad and p is not self.head.centers]

    def configure_optimizers(self):
        (ours, theirs, settings), others = self.kind, self.others()
        if self.plain:
            return theirs([{"params": part} for part in ([self.head.centers], others) if part], **settings)
        return ours(self.head, **settings, backbone=theirs(others, **settings) if others else None)

    def train_with(self, optimizer):
        for batch in self.batches:
            self.training_step(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer


def assert_continues(first, optimizer, second, saved=None):
    """``second``, with its own optimizer, goes on from the state as ``first`` does."""
    second.load_state_dict(first.state_dict())
    successor = second.configure_optimizers()
    successor.param_groups[0]["lr"] = 5.0
    successor.load_state_dict(copy.deepcopy(saved or optimizer.state_dict()))
    first.train_with(optimizer)
    second.train_with(successor)
    torch.testing.assert_close(second.state_dict(), first.state_dict())


@each_kind
def test_torchs_optimizer_continues_ours(kind):
    first = Recogniser(kind, plain=False)
    assert_continues(first, first.train_with(first.configure_optimizers()), Recogniser(kind, plain=True))


@each_kind
@pytest.mark.parametrize("layout", ["centres first", "centres last", "one group", "named"])
def test_ours_continues_torchs_optimizer(kind, layout):
    first = Recogniser(kind, plain=True)
    groups = [{"params": [first.head.centers], "lr": 0.02}, {"params": first.others()}]
    parameters = {
        "centres first": groups,
        "centres last": groups[::-1],
        "one group": first.parameters(),
        "named": first.named_parameters(),
    }
    optimizer = first.train_with(kind[1](parameters[layout], **kind[2]))
    assert_continues(first, optimizer, Recogniser(kind, plain=False))


def test_a_state_without_moments_loads():
    kind = *SGD[:2], {"lr": 0.1, "momentum": 0}
    first = Recogniser(kind, plain=True)
    assert_continues(first, torch.optim.SGD(first.parameters(), 0.1), Recogniser(kind, plain=False))


@each_kind
def test_a_state_with_only_our_own_settings_for_the_centres_loads(kind):
    """As the first release saved it."""
    first = Recogniser(kind, plain=False)
    saved = (optimizer := first.train_with(first.configure_optimizers())).state_dict()
    saved["param_groups"][0] = optimizer.defaults | {"params": [4]}
    assert_continues(first, optimizer, Recogniser(kind, plain=False), saved)


def test_a_state_that_cannot_be_followed_is_refused():
    model, wider = Recogniser(SGD, plain=False), Recogniser(SGD, plain=True)
    wider.head = MarginSoftmaxLoss(6, 8)
    states = {
        "dampening=0.5": torch.optim.SGD(model.parameters(), momentum=0.9, dampening=0.5),
        "has 4 parameters": torch.optim.SGD(model.others()),
        r"centres of \[5, 8\]": wider.train_with(wider.configure_optimizers()),
        "in other groups": torch.optim.SGD([{"params": [p]} for p in model.parameters()]),
    }
    for message, optimizer in states.items():
        with pytest.raises(ValueError, match=message):
            model.configure_optimizers().load_state_dict(optimizer.state_dict())


def test_centres_that_cannot_be_told_from_their_neighbour_are_refused():
    head, weight = MarginSoftmaxLoss(5, 8), nn.Parameter(torch.ones(5, 8))
    (head.centers.sum() + weight.sum()).backward()
    (plain := torch.optim.SGD([weight, head.centers], momentum=0.9)).step()
    with pytest.raises(ValueError, match="could be the centres"):
        CenterSGD(head, lr=0.1, backbone=torch.optim.SGD([weight])).load_state_dict(plain.state_dict())


def finetune(model, epochs, source=None):
    callbacks = [BackboneFinetuning(1, backbone_initial_ratio_lr=0.2)]
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, enable_checkpointing=False, **QUIET)
    trainer.fit(model, DataLoader(model.batches, batch_size=None), ckpt_path=source)
    return trainer


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize(("neck", "stop"), [(True, 1), (True, 2), (False, 2)])
def test_backbone_finetuning_equals_torchs_and_resumes(kind, neck, stop, tmp_path):
    models = [Recogniser(kind, plain, neck) for plain in (False, True)]
    start = models[0].backbone.weight.clone()
    for model in models:
        finetune(Recogniser(kind, model.plain, neck), stop).save_checkpoint(tmp_path / "stop.ckpt")
        (optimizer,) = finetune(model, 4, tmp_path / "stop.ckpt").optimizers
        assert optimizer.param_groups[-1]["params"][0] is model.backbone.weight
    assert not torch.equal(models[0].backbone.weight, start)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
