"""One job of a sweep: Hydra's task function, which runs the job's command line in a process of its own.

A process for each job leaves nothing behind for the next: no process group, wandb run or GPU memory. It also
lets Lightning start a job's other ranks by repeating that job's command line.

A launcher may run the task on another machine. So the sweep and its tasks exchange files, in a hidden folder.
"""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from ..config import planning
from ..config.keys import key_of
from ..config.overrides import quote
from ..errors import Stopped, UserError
from ..system import out_of_memory, signals
from ..system.output_folder import atomic_write
from .requeue import IN_A_SWEEP

PROGRAM = (sys.executable, "-m", "fulgurite.recipes.cli")
_POLL_SECONDS = 0.1
_LONGEST_GROUP = 128  # that wandb takes


@dataclass
class Record:
    """What became of a job.

    Attributes:
        status: ``done``, ``failed``, ``stopped``, or ``unfinished`` if its launcher lost it.
        monitor: The metric that chooses ``best.ckpt``, of ``train`` and ``eval``.
        mode: ``max`` or ``min``, whichever is better.
        score: Its value for ``best.ckpt``, or for the checkpoint that ``eval`` measured.
    """

    number: int
    overrides: list[str]
    folder: str
    status: str = "unfinished"
    monitor: str | None = None
    mode: str = "max"
    score: float | None = None


def rank() -> str:
    """This process's, where srun, torchrun or submitit start several."""
    names = ("SUBMITIT_LOCAL_GLOBALID", "RANK", "SLURM_PROCID")
    return next((os.environ[name] for name in names if name in os.environ), "0")


def report_score(monitor: str, mode: str, score: float | None) -> None:
    """In a job's own process: tell the sweep, if there is one, how well the run did."""
    if (path := os.environ.get(IN_A_SWEEP)) and score is not None and math.isfinite(score):
        _write(Path(path), {"monitor": monitor, "mode": mode, "score": score})


@dataclass(frozen=True)
class JobRunner:
    """The task function. Launchers pickle it, so it holds plain values.

    Attributes:
        known: The ``output_dir`` of each job that is known ahead, by its overrides.
        exchange: The folder for the jobs' records, and for the request to stop.
        count: Of the jobs. None if the sweeper decides as it goes.
        direction: The sweeper's, if it seeks the best score.
    """

    line: list[str]
    root: Path
    known: dict[tuple[str, ...], str | None]
    exchange: Path
    count: int | None
    search_path: list[str]
    direction: str | None
    cwd: Path = field(default_factory=Path.cwd)
    owner: tuple[str, int] = field(default_factory=lambda: _process())
    owners_rank: str = field(default_factory=rank)

    @classmethod
    def of(
        cls,
        plans: Sequence[planning.Plan],
        root: Path,
        exchange: Path,
        count: int | None,
        search_path: list[str],
        direction: Any,
    ) -> Self:
        known = {tuple(plan.overrides): plan.config["output_dir"] for plan in plans}
        direction = direction and getattr(direction, "name", str(direction))
        return cls([*PROGRAM, plans[0].command], root, known, exchange, count, search_path, direction)

    def __call__(self, _config: object) -> float:
        """Run the job that Hydra has in hand, and give its score. One without a score gets the worst."""
        hydra = HydraConfig.get()
        typed: Any = OmegaConf.to_container(hydra.overrides.task)
        overrides = [*self.search_path, *typed]
        folder = Path(self.known.get(tuple(overrides)) or self.root, str(hydra.job.num))
        record = Record(hydra.job.num, overrides, str(folder))
        if self.owner == _process():
            if signals.received():
                raise Stopped(128 + signals.received())
            self._run(record)
        elif not (self.exchange / "stop").exists():
            with _as_a_worker():
                self._run(record)
        if record.score is None or record.status != "done":
            return math.inf if self.direction == "minimize" else -math.inf
        if self.direction not in (None, wanted := f"{record.mode}imize"):
            raise UserError(
                f"The sweeper would seek the worst {record.monitor}. Set hydra.sweeper.direction={wanted}."
            )
        return record.score

    def stop_all(self) -> None:
        """Have the running jobs save and end, and the others not start."""
        with suppress(OSError):
            (self.exchange / "stop").touch()

    def records(self) -> list[Record]:
        """Those of the jobs that have started, in order."""
        found = [Record(**json.loads(file.read_bytes())) for file in self.exchange.glob("job-*.json")]
        return sorted(found, key=lambda record: record.number)

    def _run(self, record: Record) -> None:
        swept = [each for each in record.overrides if not all(each in other for other in self.known)]
        place = f"{record.number + 1} of {self.count}" if self.count else record.number + 1
        print(f"\nJob {place}: {' '.join(swept)}", flush=True)
        self._save(record)
        overrides = [override for override in record.overrides if key_of(override) != "output_dir"]
        score = self.exchange / f"score-{record.number}.json"
        # PYTHONSAFEPATH: so that no local folder shadows a package
        environment = os.environ | {"PYTHONSAFEPATH": "1", IN_A_SWEEP: str(score)}
        environment.setdefault("WANDB_RUN_GROUP", self.root.name[:_LONGEST_GROUP])
        if self.count != 1:
            environment.pop("WANDB_RUN_ID", None)  # it would make one wandb run of them all
        line = [*self.line, *overrides, f"output_dir={quote(record.folder)}"]
        with _started(line, environment, self.cwd) as (process, time_is_up):
            signals.defer(partial(self._pass_on, process), until_repeated=False)
            is_told = False
            while (status := process.poll()) is None:
                if not (is_told or signals.received()) and (time_is_up or (self.exchange / "stop").exists()):
                    process.terminate()
                    is_told = True
                time.sleep(_POLL_SECONDS)
            record.status = (
                "done" if status == 0 else "stopped" if is_told or signals.received() else "failed"
            )
            if score.exists():
                vars(record).update(json.loads(score.read_bytes()))
            self._save(record)
        if status == -9:  # SIGKILL left it no last words
            advice = planning.plan(self.line[-1], overrides).memory_advice
            print(f"error: {out_of_memory.killed('The job', advice)}", file=sys.stderr)

    def _pass_on(self, process: subprocess.Popen, number: int) -> None:
        """A launcher may repeat a Ctrl-C to its workers, and the job would then stop without saving."""
        is_relayed = number == signal.SIGINT and self.owner != _process()
        process.send_signal(signal.SIGTERM if is_relayed else number)

    def _save(self, record: Record) -> None:
        if rank() == self.owners_rank:  # submitit runs the task once for each rank
            _write(self.exchange / f"job-{record.number}.json", asdict(record))


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _write(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content).encode())


@contextmanager
def _as_a_worker() -> Iterator[None]:
    """Handle signals during a job, and ignore them after it: joblib kills all jobs when one worker dies."""
    with suppress(ValueError):  # only the main thread can
        for number in signals.SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    with signals.handled():
        yield


@contextmanager
def _started(
    line: list[str], environment: dict[str, str], cwd: Path
) -> Iterator[tuple[subprocess.Popen, list[int]]]:
    """Start a job. If SIGUSR2 has a handler, list that signal, and hold it back until the block ends.

    With it, submitit is warned of the time limit, and requeues at once. The job has to save first.
    """
    held: list[int] = []
    theirs = signal.getsignal(signal.SIGUSR2) if os.name == "posix" else None
    if not callable(theirs):
        yield subprocess.Popen(line, env=environment, cwd=cwd), held
        return
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the job inherits this, and SLURM signals it too
    try:
        process = subprocess.Popen(line, env=environment, cwd=cwd)
        signal.signal(signal.SIGUSR2, lambda number, _: held.append(number))
        yield process, held
    finally:
        signal.signal(signal.SIGUSR2, theirs)
    if held:
        signal.raise_signal(signal.SIGUSR2)
