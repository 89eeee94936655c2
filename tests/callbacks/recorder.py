"""A stranger's module that notes the batches it is given, and a quiet Trainer for it."""

from collections import defaultdict

import lightning.pytorch
import torch
from torch.utils.data import DataLoader

from fulgurite import Augment

HEIGHT, WIDTH = 9, 13


def make_images(count=3):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, 3, HEIGHT, WIDTH), dtype=torch.uint8, generator=generator)


def make_augment(**settings):
    return Augment(**{"degrees": 30, "max_shift": 2, **settings})


def as_is(batch):
    return batch


def repeat(batch, times=2):
    """Yield the very same objects again and again, as a cached data set does."""
    return DataLoader([batch] * times, batch_size=None, collate_fn=as_is)


def make_trainer(*callbacks, package=lightning.pytorch, **settings):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0}
    return package.Trainer(callbacks=list(callbacks), **{**quiet, **defaults, **settings})


def all_differ(tensors):
    return len(torch.stack(list(tensors)).unique(dim=0)) == len(tensors)


class Recording:
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = defaultdict(list)

    def training_step(self, batch):
        self.seen[self.trainer.state.stage.value].append(batch)
        return self.weight.square()

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Recorder(Recording, lightning.pytorch.LightningModule):
    pass


class SyncWatcher(Recorder):
    """Has CUDA report host syncs, by ``"warn"`` or ``"error"``, while the callback handles a batch."""

    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.seen["train"]:  # the first batch compiles the kernels and uploads constants
            torch.cuda.set_sync_debug_mode(self.mode)
        return batch

    def on_train_batch_start(self, *_):
        torch.cuda.set_sync_debug_mode("default")


def fit(callback, batch, times=2, **settings):
    """Give the training batches that the module sees."""
    module = Recorder()
    make_trainer(callback, **settings).fit(module, repeat(batch, times))
    return module.seen["train"]
