"""Where a run's figures, pictures and tables go: always into its folder, and to the chosen logger."""

import importlib.util
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from omegaconf import OmegaConf
from PIL.Image import Image

from ..config.composition import flatten
from ..config.instantiate import blame, build
from ..config.planning import Plan
from ..errors import UserError
from ..system import signals
from ..system.output_folder import CONFIG, LAST, METRICS, PICTURES, TABLES, atomic_write
from ..system.spreadsheet import Cell, to_csv
from . import wandb_resume
from .history import History
from .overlays import Overlay, wandb_boxes

log = logging.getLogger(__name__)

_LOGIN_SECONDS = 120


class RunLogger:
    """Lives on the first rank only. With ``continues``, the folder holds an earlier part of this run."""

    def __init__(self, folder: Path, plan: Plan, *, continues: bool = False) -> None:
        self.folder = folder
        checkpoint = plan.checkpoint if continues else None
        noted = checkpoint.about if checkpoint else {}
        self._history = (
            History(folder, checkpoint.step or 0, noted.get("history_rows"))
            if checkpoint
            else History(folder)
        )
        self._rows_in_logger = 0
        save_dir = folder / str((plan.config.get("logger") or {}).get("save_dir", ""))
        parts = wandb_resume.earlier_parts(save_dir) if continues else []
        self._wandb_id = wandb_resume.run_id(noted.get("wandb_id"), parts)
        self._logger = _build_logger(plan, folder, self._wandb_id)
        config = plan.config | {"output_dir": str(folder)}
        self._write(CONFIG, OmegaConf.to_yaml(config))
        if self._logger:
            with blame("logger"):
                _send_settings(self._logger, config | {"choices": plan.choices})
        if isinstance(self._logger, WandbLogger):
            run = self._logger.experiment
            run.define_metric(wandb_resume.ROW, hidden=True)
            if continues:
                held = wandb_resume.rows_held(run, parts) if run.id == self._wandb_id else 0
                self._catch_up(self._history.count if held is None else held, _repeats_itself(plan))
                wandb_resume.mend(parts)
            self._wandb_id = run.id

    def position(self) -> dict[str, Any]:
        """What a checkpoint has to note, for the resumed run to continue these records."""
        return {"history_rows": self._history.count, "wandb_id": self._wandb_id}

    def log(self, figures: Mapping[str, float], step: int) -> None:
        self._history.add({"step": step, **figures})
        if self._history.count > self._rows_in_logger:
            self._send(figures, step, self._history.count)

    def _send(self, figures: Mapping[str, float], step: int, row: int) -> None:
        if self._logger:
            number = {wandb_resume.ROW: row} if isinstance(self._logger, WandbLogger) else {}
            with self._outliving_wandb():
                self._logger.log_metrics({**figures, **number}, step)

    @contextmanager
    def _outliving_wandb(self) -> Iterator[None]:
        """Slurm and systemd send SIGTERM to wandb's process too, which ends before this one has saved."""
        try:
            yield
        except Exception as error:
            is_gone = isinstance(error, ConnectionError) or signals.received()
            if not (is_gone and isinstance(self._logger, WandbLogger)):
                raise
            import wandb

            self._logger = None
            with suppress(Exception):  # or it fails again as Python exits, with a traceback
                wandb.teardown(exit_code=1)
            if not signals.received():
                log.warning("wandb's process has ended. Resuming this run will send it the missing figures.")

    def _catch_up(self, held: int, repeats_itself: bool) -> None:
        """Send wandb the rows that a kill lost. It cannot give back those beyond the checkpoint."""
        for row, figures in enumerate(self._history.figures()[held:], held + 1):
            step = int(figures.pop("step", 0))
            self._send(figures, step, row)
        if held > self._history.count and repeats_itself:
            self._rows_in_logger = held
            print("wandb already has figures from after the checkpoint, so those are not sent again.")
        elif held > self._history.count:
            print("wandb keeps its figures from after the checkpoint, so it will show those steps twice.")

    def show(self, name: str, picture: Image, step: int) -> None:
        with atomic_write(self.folder / PICTURES / f"{name}.png") as file:
            picture.save(file, format="png")
        if isinstance(self._logger, WandbLogger):
            with self._outliving_wandb():
                self._logger.log_image(f"pictures/{name}", [picture], step)
        elif isinstance(self._logger, TensorBoardLogger):
            self._logger.experiment.add_image(
                f"pictures/{name}", np.asarray(picture), step, dataformats="HWC"
            )

    def show_boxes(self, name: str, overlays: Callable[[], Sequence[Overlay]], step: int) -> None:
        """Only wandb can switch boxes on and off, so for other loggers nothing is decoded."""
        if isinstance(self._logger, WandbLogger) and (shown := overlays()):
            images, captions = [overlay.image for overlay in shown], [overlay.caption for overlay in shown]
            boxes = wandb_boxes(shown)
            with self._outliving_wandb():
                self._logger.log_image(f"boxes/{name}", images, step, caption=captions, boxes=boxes)

    def save_table(self, name: str, rows: Sequence[Mapping[str, Cell]]) -> None:
        with atomic_write(self.folder / TABLES / f"{name}.csv") as file:
            file.write(to_csv(list(rows[0]) if rows else [], (row.values() for row in rows)))

    def show_table(self, name: str, rows: Sequence[Mapping[str, Cell]], step: int) -> None:
        if isinstance(self._logger, WandbLogger) and rows:
            cells = [list(row.values()) for row in rows]
            with self._outliving_wandb(), _staging_in(self.folder / "wandb"):
                self._logger.log_table(f"tables/{name}", list(rows[0]), cells, step=step)

    def save_metrics(self, figures: Mapping[str, float]) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self._write(METRICS, json.dumps(finite, indent=2) + "\n")

    def close(self, exit_code: int) -> None:
        """After a failure, such as a full disk, the logger's own must not hide it."""
        with suppress(*([Exception] if exit_code else [])), self._outliving_wandb():
            if self._logger:
                self._logger.finalize("failed" if exit_code else "success")
            if isinstance(self._logger, WandbLogger):
                self._logger.experiment.finish(exit_code=exit_code)

    def _write(self, name: str, text: str) -> None:
        with atomic_write(self.folder / name) as file:
            file.write(text.encode())


def _send_settings(logger: Logger, config: dict[str, Any]) -> None:
    """This starts a wandb run. In a sweep, wandb has locked the swept keys and drops what is sent for them.

    Sweeping ``margin`` would so lose all of that group's values. They go under dotted keys instead.
    """
    if isinstance(logger, WandbLogger):
        import wandb

        try:
            swept = set(logger.experiment.config._locked)
        except wandb.Error as error:
            raise UserError(
                f"wandb did not start: {error}\nCheck logger.* and the WANDB_ variables."
            ) from error
        dotted = flatten({key: value for key, value in config.items() if key in swept})
        config = {key: value for key, value in (config | dotted).items() if key not in swept}
    logger.log_hyperparams(config)


def _repeats_itself(plan: Plan) -> bool:
    """Whether the steps after the checkpoint will be the ones that the interrupted run took."""
    if plan.checkpoint is None:
        return False
    before, now = plan.checkpoint.values, plan.saved()["values"]
    changed = {key.split(".")[0] for key in now if key in before and now[key] != before[key]}
    return plan.checkpoint.path.name == LAST and changed <= {
        "logger",
        "checkpoint_minutes",
        "ddp_timeout_minutes",
    }


@contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """wandb would keep a table in the home folder until it is uploaded, and fail where that is read-only."""
    chosen = "WANDB_DATA_DIR" in os.environ
    os.environ.setdefault("WANDB_DATA_DIR", str(folder))
    try:
        yield
    finally:
        if not chosen:
            del os.environ["WANDB_DATA_DIR"]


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
    if isinstance(logger, WandbLogger):
        # Lightning always passes it, and wandb warns that it is gone.
        logger._wandb_init.pop("anonymous", None)
    return None if isinstance(logger, CSVLogger) else logger


def prepare_logger(plan: Plan) -> None:
    """Set wandb up, and refuse what it would refuse, before the data is read."""
    if plan.choices.get("logger") != "wandb":
        return
    offline, project = plan.config["logger"]["offline"], plan.config["logger"]["project"]
    if offline and not importlib.util.find_spec("wandb"):
        return
    os.environ.setdefault("WANDB_CONSOLE", "off")  # else it records every redraw of the progress bar
    if offline:
        os.environ.setdefault("WANDB_SILENT", "true")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline means no crash reports either
    with blame("logger"):
        import wandb
    try:
        wandb.Settings(project=str(project))
    except wandb.Error as error:
        raise UserError(
            f"logger.project: {error}.\nChoose another name. A team's name goes in logger.entity."
        ) from error
    if offline:
        return
    try:
        wandb.login(timeout=_LOGIN_SECONDS)
    except wandb.Error as error:
        raise UserError(
            f"logger.offline=false needs a wandb account: {str(error).splitlines()[0]}\n"
            "Run `wandb login` or set WANDB_API_KEY, or stay offline and `wandb sync` later."
        ) from error
