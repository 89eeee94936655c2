import signal
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies.launchers import subprocess_script
from torch.utils.data import DataLoader

from fulgurite._compat import lightning as compat

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(LightningModule):
    """Three batches an epoch. ``events`` has each one's index, and "val" for a validation."""

    def __init__(self):
        super().__init__()
        self.weight, self.events = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, batch_idx):
        self.events.append(batch_idx)
        return self.weight * 2

    def validation_step(self, batch):
        self.events.append("val")

    def train_dataloader(self):
        return DataLoader(range(3))

    def val_dataloader(self):
        return DataLoader(range(1))

    def configure_optimizers(self):
        self.epoch_length = compat.count_training_batches(self.trainer)
        return torch.optim.SGD(self.parameters(), 0.1)


def make_trainer(hooks=(), **options):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    options = {"max_epochs": 1, "num_sanity_val_steps": 0, "logger": False, "devices": 1} | options
    return Trainer(accelerator="cpu", callbacks=[LambdaCallback(**dict(hooks))], **quiet, **options)


def fit(trainer, **options):
    trainer.fit(model := Model(), **options)
    return model


def test_batches_are_counted_and_a_validation_is_foreseen():
    seen = []

    def look(trainer, *_):
        seen.append((*compat.completed_batches(trainer), compat.validation_follows(trainer)))

    assert fit(make_trainer({"on_train_batch_end": look}, max_epochs=2, max_steps=4)).epoch_length == 3
    assert seen == [(0, 0, False), (1, 1, False), (2, 2, True), (3, 0, False)]


def test_a_stop_waits_for_the_least_number_of_epochs():
    seen = []

    def stop(trainer, *_):
        trainer.should_stop = True
        seen.append(compat.is_stopping(trainer))

    trainer = make_trainer({"on_train_epoch_end": stop}, min_epochs=2)
    compat.set_max_epochs(trainer, 5)
    fit(trainer)
    assert seen == [False, True] and compat.started_epochs(trainer) == 2


def test_a_validation_can_precede_the_first_batch():
    trainer = make_trainer()
    compat.call_before_fit_loop(trainer, lambda: compat.run_validation(trainer))
    assert fit(trainer).events == ["val", 0, 1, 2, "val"]


def test_a_step_is_logged_once_on_time_and_before_the_hook():
    def start(trainer, *_):
        trainer.fit_loop.epoch_loop._batches_that_stepped += 1  # as a resume can leave it
        compat.align_logging_step(trainer)
        compat.drop_step_metrics(trainer, ["x"])

    def end(trainer, model, *_):
        if trainer.global_step == 1:
            model.log("x", 1.0)

    seen, logger = [], DummyLogger()
    logger.log_metrics = lambda metrics, step: seen.append((metrics["x"], step))
    hooks = {"on_train_batch_start": start, "on_train_batch_end": end}
    trainer = make_trainer(hooks, logger=logger, log_every_n_steps=1)
    compat.call_after_step_logging(trainer, lambda: seen.append("hook"))
    fit(trainer)
    assert seen == [(1.0, 0), "hook", "hook", "hook"]


@pytest.mark.parametrize(
    ("hook", "step", "old_length", "position", "events"),
    [
        ("on_train_batch_end", 1, 3, (0, 1), [1, 2, 0, 1, 2, "val"]),
        ("on_train_batch_end", 2, 6, (0, 1), [1, 2, 0, 1, 2, "val"]),
        ("on_train_epoch_end", 3, 3, (0, 3), [0, 1, 2, "val"]),
    ],
)
def test_a_repositioned_checkpoint_resumes_at_the_next_batch(
    hook, step, old_length, position, events, tmp_path
):
    path = tmp_path / "a.ckpt"
    fit(make_trainer({hook: lambda it, *_: it.global_step == step and it.save_checkpoint(path)}))
    checkpoint = torch.load(path)
    assert compat.reposition(checkpoint, old_length, 3) == position
    torch.save(checkpoint, path)
    hooks = {"on_train_start": lambda trainer, _: compat.skip_finished_epoch(trainer)}
    assert fit(make_trainer(hooks, max_epochs=2, check_val_every_n_epoch=2), ckpt_path=path).events == events


def test_sigterm_reaches_only_the_handler_that_was_there():
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        trainer = make_trainer({"on_train_start": lambda *_: signal.raise_signal(signal.SIGTERM)})
        assert hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")
        compat.disable_sigterm_handling(trainer)
        fit(trainer)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received == [signal.SIGTERM] and not trainer.received_sigterm


def test_no_checkpoint_is_loaded_unasked(tmp_path, monkeypatch):
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("someone else's")
    trainer = make_trainer(default_root_dir=tmp_path)
    monkeypatch.setattr(SLURMEnvironment, "detect", lambda *_: True)
    compat.disable_checkpoint_search(trainer)
    assert fit(trainer).events == [0, 1, 2, "val"]


@pytest.mark.parametrize(
    ("strategy", "options"),
    [("auto", {}), ("ddp", {}), ("ddp_find_unused_parameters_true", {"find_unused_parameters": True})],
)
def test_ddp_is_built_on_the_current_stream(strategy, options):
    trainer, model = make_trainer(devices=2, strategy=strategy), torch.nn.Linear(1, 1)
    compat.build_ddp_on_current_stream(trainer)
    chosen = trainer.strategy
    chosen.model, chosen.determine_ddp_device_ids = model, lambda: [1]  # as on the second GPU
    with (
        mock.patch.object(compat, "DistributedDataParallel", return_value=torch.nn.Identity()) as wrapper,
        mock.patch.object(chosen, "_register_ddp_hooks"),
        mock.patch("lightning.pytorch.strategies.ddp.pl.LightningModule", torch.nn.Module),
        mock.patch("torch.cuda.stream", side_effect=AssertionError("another stream")),
    ):
        chosen.configure_ddp()
    wrapper.assert_called_once_with(model, [1], **options)


def test_ddp_is_told_to_find_unused_parameters():
    compat.find_unused_parameters(make_trainer())  # one process has nothing to be told
    trainer = make_trainer(devices=2)
    compat.find_unused_parameters(trainer)
    with mock.patch("lightning.pytorch.strategies.ddp.DistributedDataParallel") as wrapper:
        trainer.strategy._setup_model(torch.nn.Linear(1, 1))
    assert wrapper.call_args.kwargs["find_unused_parameters"] is True


def test_the_timeout_reaches_the_process_group():
    trainer = make_trainer(devices=2, strategy="ddp")
    compat.set_process_group_timeout(trainer, timedelta(seconds=7))
    with mock.patch("lightning.pytorch.strategies.ddp._init_dist_connection") as connect:
        trainer.strategy.setup_distributed()
    assert connect.call_args.kwargs["timeout"] == timedelta(seconds=7)


def test_the_launched_ranks_are_handed_over_and_not_watched():
    adopted = []

    @contextmanager
    def launching(processes):
        yield
        adopted.extend(processes)

    trainer = make_trainer(devices=3, strategy="ddp")
    assert compat.launches_scripts(trainer) and not compat.launches_scripts(make_trainer())
    compat.adopt_ranks(trainer, launching)
    with (
        mock.patch.dict("os.environ", MASTER_PORT="1"),
        mock.patch("subprocess.Popen", side_effect=["rank 1", "rank 2"]),
        mock.patch.object(subprocess_script, "_set_num_threads_if_needed"),
        mock.patch.object(subprocess_script, "_launch_process_observer") as watch,
    ):
        trainer.strategy.launcher.launch(lambda: None)
    assert adopted == ["rank 1", "rank 2"]
    watch.assert_called_once_with([])


def test_a_slurm_job_that_lightning_refuses_is_accepted(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_NNODES", "2")
    with pytest.raises(RuntimeError, match="ntasks"):
        SLURMEnvironment()
    compat.UncheckedSLURMEnvironment().validate_settings(1, 1)


def test_the_batch_size_that_is_set_weighs_what_is_logged():
    class Logging(Model):
        def training_step(self, batch, batch_idx):
            compat.set_logged_batch_size(self.trainer, 8 if batch_idx == 2 else 1)
            self.log("index", float(batch_idx), on_step=False, on_epoch=True)
            return self.weight * 2

    (trainer := make_trainer()).fit(Logging())
    assert trainer.callback_metrics["index"].item() == pytest.approx(1.7)
