import copy
import os
import pickle
import socket
import warnings
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from fulgurite import MarginSoftmaxLoss

from ..support import relative_error
from .lightning_user import Recogniser, as_under_torchrun, by_hand, trainer
from .ranks import PATIENCE, launch
from .twins import ADAMW, SGD, Twins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def on_ranks(ranks, job, *args):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch(as_under_torchrun, ranks, port, job, *args)


def assert_trained(state, epochs, tolerance=1e-3, skipped=(), clip_centers=False, **model):
    """Errors are relative to how far each parameter has moved. Gives the loss that it should have."""
    start, twin = Recogniser(**model).state_dict(), Recogniser(**model)
    loss = by_hand(twin, epochs, skipped, clip_centers)
    assert state.keys() == start.keys()
    for name, expected in twin.state_dict().items():
        assert relative_error(state[name] - start[name], expected - start[name]) < tolerance, name
    return loss


def saved(path):
    return torch.load(path, weights_only=True)["state_dict"]


def fit(make_trainer, epochs, source, target, settings):
    fitter = make_trainer(epochs)
    fitter.fit(model := Recogniser(**settings, seed=5 if source else 0), ckpt_path=source, weights_only=True)
    fitter.save_checkpoint(target)
    assert fitter.world_size == 1 or (len(model.head.centers) < 13) == model.head.sharded


@pytest.mark.slow
@pytest.mark.usefixtures("quick_spawn")
def test_ddp_spawn_equals_one_process_and_resumes_on_three_and_on_one(tmp_path):
    model, strategy = Recogniser(), DDPStrategy(start_method="spawn", timeout=PATIENCE)
    saver = ModelCheckpoint(tmp_path, "two")
    fitter = trainer(1, devices=2, strategy=strategy, enable_checkpointing=True, callbacks=saver)
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"):
        fitter.fit(model)
    assert fitter.callback_metrics["loss"].item() == pytest.approx(
        assert_trained(model.state_dict(), 1), 1e-4
    )
    assert_trained(saved(two := tmp_path / "two.ckpt"), 1)
    on_ranks(3, fit, 2, two, tmp_path / "three.ckpt", {})
    fit(trainer, 2, two, tmp_path / "one.ckpt", {"sharded": False})
    for name in ("three", "one"):
        assert_trained(saved(tmp_path / f"{name}.ckpt"), 2)


def two_ranks(make_trainer, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="fulgurite")
        fit(make_trainer, 2, folder / "one.ckpt", folder / "two.ckpt", {"kind": "adamw", "nested": True})
    model = Recogniser("adamw", nested=True, seed=5)
    (metrics,) = make_trainer(1).validate(model, ckpt_path=folder / "two.ckpt", verbose=False)
    torch.save(metrics["loss"], folder / f"loss{model.global_rank}.pt")

    with pytest.warns(UserWarning, match="Set sharded=True"):
        fit(make_trainer, 1, None, folder / "unsharded.ckpt", {"sharded": False})
    for clipping in ({"gradient_clip_val": None}, {"gradient_clip_algorithm": "value"}):
        with pytest.warns(UserWarning, match="resuming goes wrong"):
            make_trainer(1, **clipping).fit(Recogniser("torch"))
    with pytest.raises(RuntimeError, match="gradient_clip_val would clip each rank"):
        make_trainer(1).fit(Recogniser("torch"))


def test_on_two_ranks_a_nested_head_resumes_an_unsharded_one_trains_and_the_guards_fire(tmp_path):
    settings = {"kind": "adamw", "nested": True}
    fit(trainer, 1, None, tmp_path / "one.ckpt", settings)
    on_ranks(2, two_ranks, tmp_path)
    loss = assert_trained(saved(tmp_path / "two.ckpt"), 2, **settings)
    assert [torch.load(tmp_path / f"loss{rank}.pt") for rank in (0, 1)] == pytest.approx([loss, loss], 1e-4)
    assert_trained(saved(tmp_path / "unsharded.ckpt"), 1, clip_centers=True)


def one_rank(make_trainer, folder):
    for sharded in (False, True):
        fit(make_trainer, 1, None, folder / f"{sharded}.ckpt", {"sharded": sharded})


def test_ddp_on_one_rank(tmp_path):
    on_ranks(1, one_rank, tmp_path)
    for sharded in (False, True):
        assert_trained(saved(tmp_path / f"{sharded}.ckpt"), 1)


class Overflowing(Recogniser):
    def training_step(self, batch):
        is_first_of_second_step = self.training and self.trainer.fit_loop.total_batch_idx == 2
        return super().training_step(batch) * (torch.inf if is_first_of_second_step else 1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_16_mixed_skips_a_step_and_clips_the_backbone_only(backend, monkeypatch):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the kernels are compiled, not interpreted")
    with monkeypatch.context() as patch:
        patch.setenv("FULGURITE_BACKEND", backend)
        model, scaler = Overflowing(), torch.amp.GradScaler("cpu", init_scale=1024.0)
        trainer(2, plugins=MixedPrecision("16-mixed", "cpu", scaler), limit_val_batches=0).fit(model)
    assert scaler.get_scale() == 512
    assert_trained(model.state_dict(), 2, 2e-2, skipped=[1])


each_way = pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])


@each_way
@pytest.mark.parametrize("sharded", [False, True])
def test_a_copied_head_leaves_its_optimizer_behind(duplicate, sharded):
    twins = Twins(torch.device("cpu"), sharded=sharded)
    twins.train(1)
    head, batch = duplicate(twins.head), (torch.randn(3, 19), torch.tensor([4, 0, 9]))
    (loss := (head if sharded else torch.compile(head, backend="eager", fullgraph=True))(*batch)).backward()
    assert head.centers.grad.any() and twins.head.centers.grad is None
    torch.testing.assert_close(loss, twins.head(*batch))


@each_way
def test_a_large_sharded_head_is_copied_before_it_is_drawn(duplicate, monkeypatch):
    monkeypatch.setattr("fulgurite.losses.centers._MAX_WHOLE_NUMEL", 10)
    head = duplicate(MarginSoftmaxLoss(7, 3, sharded=True))
    assert not head.centers.numel()
    assert head.logits(torch.ones(2, 3)).shape == (2, 7) and head.centers.all()


@each_way
@pytest.mark.parametrize("kind", [SGD, ADAMW], ids=["sgd", "adamw"])
def test_an_optimizer_copied_with_its_model_goes_on(duplicate, kind):
    twins = Twins(torch.device("cpu"), kind)
    twins.train(1)
    twins = duplicate(twins)
    twins.train(2)
    twins.assert_equal()


def test_the_other_optimizers_state_is_refused():
    sgd, adamw = (Twins(torch.device("cpu"), kind).optimizer for kind in (SGD, ADAMW))
    with pytest.raises(ValueError, match="not the state of a CenterAdamW"):
        adamw.load_state_dict(sgd.state_dict())
