import functools
import math
from types import SimpleNamespace

import pytest
import torch

from fulgurite.recipes.classify.task import ClassifyTask
from fulgurite.recipes.face.task import FaceTask
from fulgurite.recipes.training.callbacks.divergence import Diverged, DivergenceGuard
from fulgurite.recipes.wsddn.task import DetectionTask

from ..running import checkpoint, refusal
from .jobs import RECIPES, assert_same_run, resume

TASKS = dict(zip(RECIPES, (FaceTask, ClassifyTask, DetectionTask), strict=True))


def saved_steps(folder):
    return [checkpoint(folder, name)["global_step"] for name in ("last", "best")]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_nan_between_logging_steps_is_named_and_saves_nothing(recipe, line, folder, monkeypatch, capsys):
    epoch, step = 5 if recipe == "face" else 3, TASKS[recipe].training_step

    @functools.wraps(step)
    def spoilt(task, *batch):
        outputs = step(task, *batch)  # the gradient stays finite, so no later step shows it
        return outputs | {"loss": outputs["loss"] + (math.nan if task.global_step == epoch + 1 else 0)}

    monkeypatch.setattr(TASKS[recipe], "training_step", spoilt)
    message = refusal(capsys, *line(recipe, folder, "trainer.log_every_n_steps=50"))
    assert f"The loss is nan at step {epoch + 2}." in message and "optimizer.lr=" in message
    assert f"last.ckpt holds step {epoch}." in message
    assert saved_steps(folder) == [epoch, epoch]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["head.centers", "running_var", "momentum_buffer"])
def test_a_state_that_is_not_finite_is_not_saved(name, line, unbroken, folder, monkeypatch, capsys):
    def spoil(guard, trainer, task, *arguments, check=DivergenceGuard.on_train_batch_end):
        state = task.state_dict() | trainer.optimizers[0].state_dict()["state"][0]
        if trainer.global_step == 7:
            tensor = next(value for key, value in state.items() if key.endswith(name))
            tensor[0] = math.inf
        check(guard, trainer, task, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(DivergenceGuard, "on_train_batch_end", spoil)
        message = refusal(capsys, *line("face", folder, "checkpoint_minutes=0"))
    assert "After step 7" in message and name in message
    assert saved_steps(folder) == [6, 5]
    resume(folder)
    assert_same_run(folder, unbroken("face"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_finite_weights_whose_outputs_overflow_are_not_saved(recipe, line, folder, monkeypatch, capsys):
    def inflate(task, *_):
        for parameter in task.parameters() if task.current_epoch == 1 else ():
            parameter.data.fill_(1e30)

    monkeypatch.setattr(TASKS[recipe], "on_validation_start", inflate)
    assert "outputs are not finite" in refusal(capsys, *line(recipe, folder))
    assert saved_steps(folder) == [5 if recipe == "face" else 3] * 2


def feed(losses, *, scaler=None, logs=True):
    task = SimpleNamespace(config={"optimizer": {"lr": 0.1}}, is_logging_step=lambda: logs)
    trainer = SimpleNamespace(
        lightning_module=task,
        precision="16-mixed",
        precision_plugin=SimpleNamespace(scaler=scaler),
        gradient_clip_val=None,
    )
    guard = DivergenceGuard()
    for task.current_step, loss in enumerate(losses, 1):
        guard.on_train_batch_end(trainer, task, {"loss": torch.as_tensor(loss)})


def test_a_scaler_may_skip_overflows_until_they_persist():
    passing = [1.0, *[math.inf] * 9, 1.0]
    with pytest.raises(Diverged, match=r"(?s)nan at step 12\..*16-mixed overflows"):
        feed([*passing, *[math.nan] * 10], scaler=object())


def test_losses_stay_on_the_device_between_logging_steps_but_not_for_ever():
    unreadable = torch.empty((), device="meta")
    feed([unreadable] * 199, logs=False)
    with pytest.raises(Diverged, match="step 1"):
        feed([math.nan] * 200, logs=False)
