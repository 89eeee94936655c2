"""Train under ddp_spawn, resume under ddp, and save what each rank saw."""

import os

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from fulgurite import GPUAugmentation

from ..metrics import test_detections, test_pairs, test_retrieval, test_tpir_at_fpir
from .recorder import Recorder, make_augment, make_images, make_trainer, repeat


class Saving(Recorder):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def prepare_data(self):
        torch.seed()  # on rank 0 only, so the global seed differs between ranks and between runs

    def on_train_end(self):
        torch.save(self.seen["train"], f"{self.path}{self.global_rank}.pt")
        if self.trainer.ckpt_path is None:
            test_pairs.check_on_ranks(self.global_rank)
            test_detections.check_on_ranks(self.global_rank)
            test_retrieval.check_on_ranks(self.global_rank)
            test_tpir_at_fpir.check_on_ranks(self.global_rank)


def train(strategy, path, resume=None):
    saver = ModelCheckpoint(path, "{step}", every_n_train_steps=1, save_top_k=-1)
    callback = GPUAugmentation(make_augment())
    trainer = make_trainer(callback, saver, strategy=strategy, devices=2, enable_checkpointing=True)
    trainer.fit(Saving(path), repeat(make_images(), 6), ckpt_path=resume, weights_only=True)


def resume(rank, port, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    train("ddp", folder / "resumed", folder / "unbroken" / "step=1.ckpt")
