"""Train on two ranks, and save what each saw: ``python -m tests.callbacks.two_ranks STRATEGY FOLDER``."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from fulgurite import GPUAugmentation

from ..metrics.test_pairs import check_on_ranks
from .recorder import Recorder, make_augment, make_images, make_trainer, repeat


class Saving(Recorder):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def on_train_end(self):
        torch.save(self.seen["train"], f"{self.path}{self.global_rank}.pt")
        check_on_ranks(self.global_rank)


def train(strategy, folder, name, resume=None):
    torch.seed()  # another seed in each run, and under ddp on each rank
    saver = ModelCheckpoint(folder / name, "{step}", every_n_train_steps=1, save_top_k=-1)
    callback = GPUAugmentation(make_augment())
    trainer = make_trainer(callback, saver, strategy=strategy, devices=2, enable_checkpointing=True)
    trainer.fit(Saving(folder / name), repeat(make_images(), 6), ckpt_path=resume, weights_only=True)


if __name__ == "__main__":
    strategy, folder = sys.argv[1], Path(sys.argv[2])
    train(strategy, folder, "unbroken")
    if strategy == "ddp":  # the same two processes go on, so this costs no start-up
        train(strategy, folder, "resumed", folder / "unbroken" / "step=1.ckpt")
