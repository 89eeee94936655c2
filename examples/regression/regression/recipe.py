"""The recipe's data, its LightningModule, and the two functions that its spec names."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchmetrics import MeanAbsoluteError

from fulgurite.recipes import Parts, Plan, ShardedData, Task, UserError, build, results


def read_table(path: str) -> Tensor:
    """Read a CSV of numbers as ``[rows, columns]``."""
    try:
        return torch.from_numpy(np.loadtxt(path, np.float32, delimiter=",", skiprows=1, ndmin=2))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as a CSV of numbers: {error}") from error


class RegressionData(ShardedData):
    """Validates on every fifth row, and trains on the others."""

    def __init__(self, *, root: str, **options: Any) -> None:
        super().__init__(**options)
        table = read_table(root)
        self.features, held = table.shape[1] - 1, torch.arange(len(table)) % 5 == 0
        self.train_set = TensorDataset(table[~held, :-1], table[~held, -1])
        self.val_set = TensorDataset(table[held, :-1], table[held, -1])

    def train_dataloader(self) -> Iterable[Any]:
        return self.shuffled_loader(self.train_set)

    def val_dataloader(self) -> Iterable[Any]:
        return self.ordered_loader(self.val_set)


class RegressionTask(Task):
    """A perceptron with one hidden layer."""

    monitor, monitor_mode = "val/mae", "min"

    def __init__(self, config: Mapping[str, Any], features: int) -> None:
        super().__init__(config)
        hidden = config["hidden"]
        self.model = nn.Sequential(
            nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 1), nn.Flatten(0)
        )
        self.loss, self.mae = build("loss", config["loss"]), MeanAbsoluteError()

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.loss(self.model(batch[0]), batch[1])

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.mae.update(self.model(batch[0]), batch[1])
        self.log("val/mae", self.mae)


def assemble(plan: Plan, trainer: Trainer) -> Parts:
    """Put the recipe together for ``train`` and ``eval``."""
    data = RegressionData(**plan.config["data"], seed=plan.config["seed"])
    return Parts(RegressionTask(plan.config, data.features), data)


def predict(plan: Plan) -> None:
    """Write a prediction for each row of ``input``, which has no column of targets."""
    assert plan.checkpoint
    rows = read_table(plan.config["input"])
    task = RegressionTask(plan.config, rows.shape[1])
    plan.checkpoint.load_into(task)
    with results(plan, ["predictions.csv"]) as folder, torch.no_grad():
        np.savetxt(
            folder / "predictions.csv", task.model(rows).numpy(), "%.6g", header="prediction", comments=""
        )
