import json

import pytest
from lightning.pytorch.loggers import WandbLogger

from fulgurite._compat import wandb as compat

wandb = pytest.importorskip("wandb")


@pytest.mark.slow
def test_an_offline_run_of_a_sweep_reads_back(tmp_path, monkeypatch):
    (swept := tmp_path / "swept.yaml").write_text(json.dumps({"margin": {"value": "arcface"}}))
    sweep = {"SWEEP_ID": "sweep", "RUN_ID": "trial", "MODE": "offline", "SWEEP_PARAM_PATH": str(swept)}
    for name, value in (sweep | {"SILENT": "true", "CONSOLE": "off", "ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb.teardown()  # it reads those variables once
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    rows = [{"a/b": 0.5}, {"long": "x" * 70_000}, {"a/b": 2}]  # the second spans three blocks
    try:
        assert compat.swept_keys(logger.experiment) == {"margin"}
        for row in rows:
            logger.experiment.log(row)
    finally:
        wandb.finish()
        wandb.teardown()
    (file,) = compat.log_files(tmp_path)
    assert compat.is_offline(file) and compat.run_id_of(file) == "trial"
    assert all(row.items() <= read.items() for row, read in zip(rows, compat.read_history(file), strict=True))
    assert [*compat.read_records(file)][-1][1] == file.stat().st_size


def test_wandb_is_not_given_the_argument_that_it_has_dropped(monkeypatch):
    def init(**arguments):
        raise LookupError(sorted(arguments))

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setenv("WANDB_MODE", "offline")
    compat.drop_anonymous_argument(logger := WandbLogger(offline=True))
    with pytest.raises(LookupError, match="project") as error:
        _ = logger.experiment
    assert "anonymous" not in str(error.value)
