"""A user's programs, which run unchanged on release 0.1.0 and on this code."""

import csv
import json
from pathlib import Path

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import fulgurite
from fulgurite.recipes.cli import main

COMMON = (
    *("trainer=cpu", "trainer.max_epochs=2", "trainer.log_every_n_steps=1", "logger=csv"),
    *("data.batch_size=4", "data.num_workers=0", "schedule=constant", "optimizer.lr=0.01"),
)
SMALL = ("backbone=small", "backbone.width=2", "backbone.embedding_size=5", "data.image_size=[13,11]")
FACE = ("recipe=face", *SMALL, "data.holdout=0.4")
WSDDN = (
    *("recipe=wsddn", "backbone=tiny", "backbone.channels=3", "model.hidden=6", "model.pool_size=2"),
    *("data.scales=[24]", "data.max_proposals=12", "cscm.start_batch=1", "cscm.map_size=16"),
    *("cscm.smoothing=0", "refinement.start_batch=2", "test.detections=3"),
)
RUNS = {  # each is stopped in its second epoch
    "face_format_1": FACE,
    "face_format_2": (*FACE, "margin=adaface", "head.warmup_epochs=1.9", "optimizer=adamw"),
    "classify": ("recipe=classify", *SMALL),
    "wsddn": WSDDN,
}


def run_command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def read_metrics(folder):
    metrics = json.loads((folder / "metrics.json").read_text())
    return {name: value for name, value in metrics.items() if "second" not in name}


def evaluate(folder):
    """``folder`` holds ``run`` and ``data``, here and below."""
    paths = (f"checkpoint={folder}/run", f"data.root={folder}/data", f"output_dir={folder}/eval")
    run_command("eval", *paths, "trainer=cpu", "logger=csv")
    return read_metrics(folder / "eval")


def predict(folder):
    photos = min((folder / "data").glob("[pJ]*/"))
    paths = (f"checkpoint={folder}/run/checkpoints/best.ckpt", f"input={photos}")
    proposals = [f"data.proposals={path}" for path in folder.glob("data/proposals.npz")]
    run_command("predict", *paths, *proposals, f"output_dir={folder}/predict", "trainer=cpu")
    numbers = {}
    for path in (folder / "predict").iterdir():
        if path.suffix == ".npy":
            numbers[path.name] = np.load(path).tolist()
        elif path.suffix == ".csv":
            with path.open(encoding="utf-8-sig") as file:
                numbers[path.name] = [[_parse(cell) for cell in row] for row in csv.reader(file)]
    return numbers


def _parse(cell):
    try:
        return float(cell)
    except ValueError:
        return Path(cell).name


def resume(folder):
    run = folder / "run"
    run_command("train", f"resume={run}", f"data.root={folder}/data", "trainer.max_steps=-1")
    with (run / "metrics.csv").open() as file:
        losses = {row["step"]: float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]}
    return {"metrics": read_metrics(run), "losses": losses}


def wave(*shape):
    """Values that depend on no random generator."""
    return (torch.arange(np.prod(shape), dtype=torch.float64) ** 2).sin().view(shape).float()


def call_module(module):
    """Outputs in training mode and then in eval mode, so that running statistics count."""
    labels = torch.tensor([0, 4, 2, 2])
    if isinstance(module, fulgurite.Augment):
        inputs = [(wave(2, 3, 5, 4).abs() * 255).byte()]
    elif isinstance(module, fulgurite.SmoothL1Loss):
        inputs = [wave(4, 6), wave(6, 4).T]
    else:
        inputs = [wave(4, 6) * (1 if isinstance(module, fulgurite.CombinedMargin) else 12), labels]
    torch.manual_seed(0)
    return [module.train(mode)(*inputs).flatten().tolist() for mode in (True, False)]


class Recognizer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Linear(60, 6)
        self.head = fulgurite.MarginSoftmaxLoss.arcface(5, 6, scale=8.0)
        self.losses = []

    def training_step(self, batch):
        loss = self.head(self.backbone(batch[0].flatten(1)), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        backbone = torch.optim.AdamW(self.backbone.parameters(), 0.01)
        return fulgurite.CenterSGD(self.head, lr=0.01, momentum=0.9, backbone=backbone)


def fit(epochs, seed, ckpt_path=None):
    """The augmentation's seed comes from ``seed``, unless the checkpoint brings one."""
    torch.manual_seed(seed)
    augment = fulgurite.Augment(degrees=20, flip=0.5, color_gain=0.2, mean=0.5, std=0.5)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=[fulgurite.GPUAugmentation(augment), fulgurite.MarginWarmup(steps=5)],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    samples = TensorDataset((wave(12, 3, 5, 4).abs() * 255).byte(), torch.arange(12) % 5)
    trainer.fit(Recognizer(), DataLoader(samples, 4), ckpt_path=ckpt_path)
    return trainer
