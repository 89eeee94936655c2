"""Run a sweep through Hydra's sweeper and launcher, after checking its jobs."""

import itertools
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from fulgurite._compat.hydra import apply_overrides, grid, initialized, sweep

from ..config.composition import with_search_path
from ..config.keys import key_of
from ..config.overrides import CONFIG_DIR, SEARCH_PATH, is_of_the_sweep
from ..config.planning import Plan
from ..errors import Stopped, UserError, did_you_mean
from ..system import signals
from ..system.output_folder import new_folder, refuse_if_taken, writable
from . import requeue, sweep_table
from .sweep_job import JobRunner, rank

# Each job makes its own folder and says what it does, so Hydra is to write nothing but multirun.yaml.
_QUIET = (
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
    "hydra.sweep.subdir=.",
    "hydra.job.chdir=false",
)
_PLUGINS = "pip install hydra-joblib-launcher, hydra-submitit-launcher or hydra-optuna-sweeper"
_MOST_SAMPLES = 20  # of a swept key's values, to check ahead of a sweeper that draws its own


class Sweep:
    """A command line with ``-m``.

    Attributes:
        jobs: Each job's overrides. Of a sweeper that draws values as it goes, samples to check.
    """

    def __init__(self, command: str, overrides: Sequence[str]) -> None:
        self._command = command
        self._search_path = [each for each in overrides if key_of(each) == SEARCH_PATH]
        self._overrides = [each for each in overrides if not key_of(each).startswith(("hydra.", "hydra/"))]
        with initialized(CONFIG_DIR) as self._loader:
            self._config = self._hydra_config([each for each in overrides if is_of_the_sweep(each)])
        self._is_grid = self._config.hydra.sweeper._target_.endswith(".BasicSweeper")
        params = self._config.hydra.sweeper.get("params") or {}
        try:
            swept = [*(f"{key}={values}" for key, values in params.items()), *self._overrides]
            parsed = OverridesParser.create(self._loader).parse_overrides(swept)
            jobs = grid(parsed) if self._is_grid else _samples(parsed)
        except HydraException as error:
            raise UserError(
                f"Cannot sweep: {str(error).splitlines()[0]}\n"
                "Write KEY=A,B or KEY=range(…). For interval(…), choose a sweeper: hydra/sweeper=optuna."
            ) from error
        if not jobs:
            raise UserError("The sweep has no job, since a range(…) or glob(…) in it is empty.")
        self.jobs = [[*self._search_path, *job] for job in jobs]

    def run(self, plans: Sequence[Plan]) -> int:
        """Run the jobs, which ``plans`` are of, and compare them. Gives the exit status: 1 if any failed."""
        count = len(plans) if self._is_grid else None
        _refuse_one_wandb_id(plans if count else [*plans, *plans])
        with ExitStack() as cleanup:
            root = self._root(plans, cleanup)
            folders = [Path(plan.config["output_dir"] or root, str(n)) for n, plan in enumerate(plans)]
            saved_before = set(map(requeue.saved_at, [*folders, *root.glob("[0-9]*/")]))
            with writable(root):
                exchange = Path(tempfile.mkdtemp(prefix=".jobs-", dir=root))
            direction = self._config.hydra.sweeper.get("direction")
            runner = JobRunner.of(plans, root, exchange, count, self._search_path, direction)
            signals.defer(lambda _: runner.stop_all())
            try:
                self._launch(runner, root, count)
            finally:
                records = runner.records()
                if (
                    not signals.has_raised()
                ):  # or else jobs may be left, which have yet to see the request to stop
                    shutil.rmtree(exchange, ignore_errors=True)
                if records and rank() == "0":
                    sweep_table.report(records, root, plans[0].spec.headline_metrics, count)
        if not signals.received():
            return int(any(record.status != "done" for record in records))
        if self._command == "train" and requeue.is_asked_for(128 + signals.received()):
            if rank() != "0":  # a failure could make srun kill the task that is to requeue
                return 0
            saved = {requeue.saved_at(Path(record.folder)) for record in records}
            requeue.requeue(has_saved=bool(saved - saved_before - {None}))
        return 128 + signals.received()

    def _hydra_config(self, overrides: Sequence[str]) -> DictConfig:
        """The ``hydra`` node alone. A user's own group, such as ``+experiment=mine``, may set it too."""
        own = [
            each.partition(",")[0]
            for each in self._overrides
            if key_of(each) in ("recipe", "preset") or (each.startswith("+") and "." not in key_of(each))
            if self._search_path and not set("([{'\"") & set(each)
        ]
        options = [each for each in overrides if "/" in key_of(each)]
        try:
            selections = with_search_path([*self._search_path, *own, *_QUIET, *options])
            config = hydra.compose("config", selections, return_hydra_config=True)
            if (
                "params" in config.hydra.sweeper and not config.hydra.sweeper.params
            ):  # Hydra cannot add to a null
                config.hydra.sweeper.params = {}
            if "direction" in config.hydra.sweeper and not own:
                config.hydra.sweeper.direction = "maximize"
            apply_overrides(config, [each for each in overrides if each not in options])
        except (HydraException, MissingConfigException, OmegaConfBaseException) as error:
            raise UserError(self._explain(overrides, error)) from error
        config = OmegaConf.masked_copy(config, "hydra")
        config.hydra.job.name = "fulgurite"
        config.hydra.mode, config.hydra.overrides.task = RunMode.MULTIRUN, self._overrides
        return config

    def _explain(self, overrides: Sequence[str], error: Exception) -> str:
        for override in overrides if isinstance(error, MissingConfigException) else ():
            group, name = key_of(override), override.partition("=")[2]
            if "/" in group and name not in (options := self._loader.get_group_options(group)):
                return (
                    f"{override} is not installed.{did_you_mean(name, options)}\n"
                    f"Choose from {', '.join(options)}, or add one: {_PLUGINS}."
                )
        lines = [*str(error).splitlines()[:1], *str(error.__cause__ or "").splitlines()[:1]]
        return "\n".join(filter(None, lines))

    def _root(self, plans: Sequence[Plan], cleanup: ExitStack) -> Path:
        """The sweep's folder. A requeued sweep gets the one that it had, where its jobs' runs are."""
        command = requeue.JobCommand(f"{self._command} --multirun", list(itertools.chain(*self.jobs)))
        asked, earlier = plans[0].config["output_dir"], command.earlier_folder(plans[0])
        if rank() != "0" and not (asked or earlier):  # srun and torchrun start the sweep once for each rank
            return Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        root = Path(earlier or asked or new_folder(f"{plans[0].spec.name}-multirun"))
        for number, plan in enumerate(() if earlier else plans):
            refuse_if_taken(Path(plan.config["output_dir"] or root, str(number)))
        with writable(root):
            root.mkdir(parents=True, exist_ok=True)
            if rank() == "0":
                command.mark(root)
        return root

    def _launch(self, runner: JobRunner, root: Path, count: int | None) -> None:
        node = self._config.hydra
        with open_dict(node):
            node.sweep.dir = str(root).replace("${", r"\${")
        # joblib's workers are sheltered from Ctrl-C once they have a job. An idle one would take all with it.
        if "n_jobs" in node.launcher and (most := count or node.sweeper.get("n_jobs")):
            from joblib import effective_n_jobs

            node.launcher.n_jobs = min(most, effective_n_jobs(node.launcher.n_jobs or -1))
        launcher, sweeper = (node.runtime.choices[f"hydra/{group}"] for group in ("launcher", "sweeper"))
        if launcher != "basic":
            print(f"Launching the jobs with {launcher}, into {root}", flush=True)
        try:
            sweep(self._config, self._loader, self._overrides, runner)
        except Stopped:
            if signals.has_raised():
                raise
        except UserError:
            raise
        except Exception as error:  # a plugin's: no sbatch, a job that timed out, a setting that it refuses
            if not signals.received():
                words = "\n".join(str(error).strip().splitlines()[:3])
                raise UserError(
                    f"hydra/launcher={launcher} hydra/sweeper={sweeper} failed: {words}"
                ) from error


def _samples(overrides: Sequence[Override]) -> list[list[str]]:
    """A few jobs, in which each of a key's choices and both ends of its interval appear."""
    columns = {}
    for override in overrides:
        if isinstance(interval := override.value(), IntervalSweep):
            values = [str(interval.start), str(interval.end)]
        elif override.is_sweep_override():
            values = list(itertools.islice(override.sweep_string_iterator(), _MOST_SAMPLES))
        else:
            values = [override.get_value_element_as_str()]
        columns[override.get_key_element()] = values
    rows = max(map(len, columns.values()), default=1) if all(columns.values()) else 0
    return [[f"{key}={values[n % len(values)]}" for key, values in columns.items()] for n in range(rows)]


def _refuse_one_wandb_id(plans: Sequence[Plan]) -> None:
    nodes = [plan.config["logger"] for plan in plans if plan.choices.get("logger") == "wandb"]
    ids = [named for node in nodes if (named := node.get("version") or node.get("id"))]
    if len(set(ids)) < len(ids):
        raise UserError(
            "logger.id would make one wandb run of several jobs. To keep them together, set logger.group."
        )
