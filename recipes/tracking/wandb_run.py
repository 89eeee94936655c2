"""Start or continue a folder's wandb run, so that it holds each row of ``metrics.csv`` once.

wandb buffers what it is given, so after a kill it can be behind the checkpoint as well as ahead of it. Each
row therefore carries its number, and a resumed run looks up the last one that arrived.
"""

import importlib.util
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from PIL.Image import Image

from fulgurite._compat import wandb as compat

from ..config.composition import flatten
from ..config.instantiate import blame
from ..config.planning import Plan
from ..errors import UserError
from ..system import signals
from .history import History
from .overlays import wandb_boxes
from .report import Report

log = logging.getLogger(__name__)

_ROW, _STEP = "history_row", "trainer/global_step"
_LOGIN_SECONDS = 120


def prepare_wandb(plan: Plan) -> None:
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


def earlier_run_id(saved: object, log_files: Sequence[Path]) -> str | None:
    """The id that the checkpoint ``saved`` or, if it names none, that of the latest log."""
    if isinstance(saved, str) and re.fullmatch(r"[\w.=-]+", saved):
        return saved
    return compat.run_id_of(log_files[-1]) if log_files else None


class WandbRun:
    """Starts the run of Lightning's ``WandbLogger``, and lets training go on if wandb's process ends."""

    def __init__(self, logger: WandbLogger) -> None:
        import wandb

        self._logger, self._is_alive, self._rows_held = logger, True, 0
        compat.drop_anonymous_argument(logger)
        try:
            self.id = logger.experiment.id
        except wandb.Error as error:
            raise UserError(
                f"wandb did not start: {error}\nCheck logger.* and the WANDB_ variables."
            ) from error
        logger.experiment.define_metric(_ROW, hidden=True)

    def log_config(self, config: dict[str, Any]) -> None:
        """A sweep over ``margin`` locks that key, so the group's values go under dotted keys."""
        swept = compat.swept_keys(self._logger.experiment)
        config = config | flatten({key: value for key, value in config.items() if key in swept})
        self._logger.log_hyperparams({key: value for key, value in config.items() if key not in swept})

    def catch_up(self, history: History, held: int | None, *, repeats_steps: bool) -> None:
        """Send the rows that a kill lost. wandb cannot give back those beyond the checkpoint."""
        held = history.count if held is None else held
        for number, row in enumerate(history.rows()[held:], held + 1):
            step = int(row.pop("step", 0))
            self.log_metrics(row, step, number)
        if held > history.count and repeats_steps:
            self._rows_held = held
            print("wandb already has figures from after the checkpoint, so those are not sent again.")
        elif held > history.count:
            print("wandb keeps its figures from after the checkpoint, so it will show those steps twice.")

    def log_metrics(self, metrics: Mapping[str, float], step: int, row: int) -> None:
        if row > self._rows_held:
            self._send(self._logger.log_metrics, {**metrics, _ROW: row}, step)

    def log_plot(self, key: str, plot: Image, step: int) -> None:
        self._send(self._logger.log_image, key, [plot], step)

    def log_tables_and_boxes(self, report: Report, step: int, folder: Path) -> None:
        with _staging_in(folder / "wandb"):
            for name, rows in report.tables.items():
                if cells := [list(row.values()) for row in rows]:
                    self._send(self._logger.log_table, f"tables/{name}", list(rows[0]), cells, step=step)
        for name, make in report.overlays.items():
            if overlays := make():
                images = [overlay.image for overlay in overlays]
                options = {"caption": [each.caption for each in overlays], "boxes": wandb_boxes(overlays)}
                self._send(self._logger.log_image, f"boxes/{name}", images, step, **options)

    def finish(self, exit_code: int) -> None:
        self._send(self._logger.finalize, "failed" if exit_code else "success")
        self._send(self._logger.experiment.finish, exit_code=exit_code)

    def _send(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Slurm and systemd send SIGTERM to wandb's process too, which ends before this one has saved."""
        try:
            if self._is_alive:
                method(*args, **kwargs)
        except Exception as error:
            if not (isinstance(error, ConnectionError) or signals.received()):
                raise
            import wandb

            self._is_alive = False
            with suppress(Exception):  # or it fails again as Python exits, with a traceback
                wandb.teardown(exit_code=1)
            if not signals.received():
                log.warning("wandb's process has ended. Resuming this run will send it the missing figures.")


def rows_held(run: Any, log_files: Sequence[Path]) -> int | None:
    """How many rows the continued ``run`` already has. None if nothing tells."""
    files = [file for file in log_files if compat.run_id_of(file) == run.id]
    if not run.offline and not (files and compat.is_offline(files[-1])):
        return run.summary.get(_ROW, None if run.summary.get(_STEP) else 0)
    for file in reversed(files):
        held, has_metrics = None, False
        for row in compat.read_history(file):
            held, has_metrics = row.get(_ROW, held), has_metrics or "epoch" in row
        if held or has_metrics:  # earlier releases did not number them
            return held
    return 0 if files else None


def repair_logs(log_files: Sequence[Path]) -> None:
    """Cut a log that a kill ended back to its last whole record, or ``wandb sync`` stops at that file."""
    for file in filter(compat.is_offline, log_files):
        end = max((end for _, end in compat.read_records(file)), default=0)
        if not end:
            file.rename(file.with_suffix(".empty"))
        elif end < file.stat().st_size:
            os.truncate(file, end)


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
