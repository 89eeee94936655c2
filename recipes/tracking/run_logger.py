"""The Lightning logger of a run: it writes to the run's folder, and passes everything to the chosen one."""

import importlib.util
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from omegaconf import OmegaConf
from PIL.Image import Image

from fulgurite._compat.lightning import started_epochs
from fulgurite._compat.wandb import log_files

from ..config.instantiate import blame, build
from ..config.planning import Plan
from ..errors import UserError
from ..system.output_folder import CONFIG, LAST, METRICS, PICTURES, TABLES, atomic_write
from ..system.spreadsheet import to_csv
from .history import History
from .report import Report
from .wandb_run import WandbRun, earlier_run_id, repair_logs, rows_held

_WITHOUT_EFFECT_ON_STEPS = {"logger", "checkpoint_minutes", "ddp_timeout_minutes"}


class RunLogger(Logger):
    """``trainer.logger`` on every rank. The first one calls ``open``, and alone writes anything.

    Attributes:
        metrics: The latest value of everything logged: what ``metrics.json`` holds.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.folder = Path()
        self.metrics: dict[str, float] = {}
        self._trainer = trainer
        self._history: History | None = None
        self._chosen: Any = DummyLogger()
        self._wandb: WandbRun | None = None
        self._wandb_id: str | None = None

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    @property
    def name(self) -> str:
        """The subfolder that Lightning's callbacks write to, apart from the run's own checkpoints."""
        return "callbacks"

    @property
    def version(self) -> str:
        return ""

    @property
    def experiment(self) -> Any:
        """The chosen logger's, such as the wandb run."""
        return self._chosen.experiment

    def open(self, folder: Path, plan: Plan, *, continues: bool) -> None:
        """Write the settings and start the chosen logger. With ``continues``, the folder is this run's."""
        checkpoint = plan.checkpoint if continues else None
        saved, step = (checkpoint.about, checkpoint.step or 0) if checkpoint else ({"history_rows": 0}, 0)
        self.folder, self._history = folder, History(folder, step, saved.get("history_rows"))
        save_dir = folder / str((plan.config.get("logger") or {}).get("save_dir", ""))
        earlier_logs = log_files(save_dir) if continues else []
        self._wandb_id = earlier_run_id(saved.get("wandb_id"), earlier_logs)
        self._chosen = _build_logger(plan, folder, self._wandb_id) or self._chosen
        config = plan.config | {"output_dir": str(folder)}
        self._write(CONFIG, OmegaConf.to_yaml(config).encode())
        with blame("logger"):
            self._wandb = WandbRun(self._chosen) if isinstance(self._chosen, WandbLogger) else None
            self.log_hyperparams(config | {"choices": plan.choices})
        if self._wandb:
            if continues:
                held = rows_held(self.experiment, earlier_logs) if self._wandb.id == self._wandb_id else 0
                self._wandb.catch_up(self._history, held, repeats_steps=_repeats_steps(plan))
                repair_logs(earlier_logs)
            self._wandb_id = self._wandb.id

    def close(self, exit_code: int) -> None:
        """End the chosen logger's run. After a failure, such as a full disk, its own must not hide it."""
        with suppress(*([Exception] if exit_code else [])):
            if self._wandb:
                self._wandb.finish(exit_code)
            else:
                self._chosen.finalize("failed" if exit_code else "success")

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint has to hold, for the resumed run to continue these records."""
        return {"history_rows": self._history.count, "wandb_id": self._wandb_id} if self._history else {}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        if self._wandb:
            self._wandb.log_config(dict(params))
        else:
            self._chosen.log_hyperparams(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Add a row. Whatever the ``step``, it gets the optimizer steps taken, and the epoch from 1."""
        trainer, step = self._trainer, self._trainer.global_step
        row = {name: float(value) for name, value in metrics.items() if name not in ("step", "epoch")}
        if not row:
            return
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            row["epoch"], self.metrics["step"] = started_epochs(trainer), step
        self.metrics |= row
        if self._history:
            self._history.add({"step": step, **row})
            if self._wandb:
                self._wandb.log_metrics(row, step, self._history.count)
            else:
                self._chosen.log_metrics(row, step)

    def log_plot(self, name: str, plot: Image) -> None:
        """Write ``pictures/NAME.png``, and show it in wandb or TensorBoard."""
        key, step = f"pictures/{name}", self._trainer.global_step
        with atomic_write(self.folder / PICTURES / f"{name}.png") as file:
            plot.save(file, format="png")
        if self._wandb:
            self._wandb.log_plot(key, plot, step)
        elif isinstance(self._chosen, TensorBoardLogger):
            self.experiment.add_image(key, np.asarray(plot), step, dataformats="HWC")

    def show(self, report: Report) -> None:
        """Draw the report's plots. Only wandb can show its tables and boxes."""
        for name, draw in report.plots.items():
            self.log_plot(name, draw())
        if self._wandb:
            self._wandb.log_tables_and_boxes(report, self._trainer.global_step, self.folder)

    def save_tables(self, report: Report) -> None:
        """Write each ``tables/NAME.csv``."""
        for name, rows in report.tables.items():
            content = to_csv(rows[0] if rows else [], (row.values() for row in rows))
            self._write(f"{TABLES}/{name}.csv", content)

    def save_metrics(self, further: Mapping[str, float]) -> None:
        """Write ``metrics.json``."""
        finite = {name: value for name, value in {**self.metrics, **further}.items() if math.isfinite(value)}
        self._write(METRICS, f"{json.dumps(finite, indent=2)}\n".encode())

    def _write(self, name: str, content: bytes) -> None:
        with atomic_write(self.folder / name) as file:
            file.write(content)


def _repeats_steps(plan: Plan) -> bool:
    """Whether the steps and rows after the checkpoint will be those of the interrupted run."""
    checkpoint = plan.checkpoint
    if checkpoint is None or checkpoint.about.get("callbacks", []) != list(plan.config["callbacks"]):
        return False
    before, now = checkpoint.values, plan.saved()["values"]
    changed = {key.split(".")[0] for key in now if key in before and now[key] != before[key]}
    return checkpoint.path.name == LAST and changed <= _WITHOUT_EFFECT_ON_STEPS


def _build_logger(plan: Plan, folder: Path, wandb_id: str | None) -> Logger | None:
    node, choice = plan.config.get("logger"), plan.choices.get("logger")
    if node is None:
        return None
    extra = {"save_dir": str(folder / str(node["save_dir"]))} if "save_dir" in node else {}
    if choice == "tensorboard" and not importlib.util.find_spec("tensorboard"):
        raise UserError(
            "logger=tensorboard needs an extra. In Fulgurite's folder, run: pip install '.[tensorboard]'"
        )
    if choice == "wandb":
        if node["offline"] and not importlib.util.find_spec("wandb"):
            print("wandb is not installed, so this run logs to its folder only.")
            return None
        extra["name"] = str(node["name"] or "/".join(folder.parts[-2 if folder.name.isdigit() else -1 :]))
        if wandb_id and not (node.get("id") or node.get("version")):
            extra["id"] = wandb_id
    logger = build("logger", node | extra)
    return None if isinstance(logger, CSVLogger) else logger
