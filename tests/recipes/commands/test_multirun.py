import importlib.util

import pytest

from fulgurite.recipes.cli import main
from fulgurite.recipes.config.overrides import expand

from ..running import TINY, checkpoint, metrics, refusal, wandb_records

pytestmark = pytest.mark.usefixtures("cwd")


def test_sweeps_expand_in_hydras_grammar(cwd):
    (cwd / "a,b").mkdir()
    jobs = expand(
        ["margin=glob(c*)", "seed=range(2)", "data.root=a,b", "data.image_size=[3,5]"], multirun=True
    )
    assert sorted(jobs) == [
        [f"margin={margin}", f"seed={seed}", "data.root='a,b'", "data.image_size=[3,5]"]
        for margin in ("combined", "cosface", "cosface_mild")
        for seed in (0, 1)
    ]
    assert expand(["data.root=c,d"], multirun=True) == [["data.root='c'"], ["data.root='d'"]]


def test_no_job_starts_if_a_later_one_is_misspelt_or_its_folder_taken(capsys, cwd):
    assert "cosface?" in refusal(capsys, "train", "-m", *TINY, "margin=arcface,cosfase")
    (cwd / "sweep" / "1" / "checkpoints").mkdir(parents=True)
    assert "holds a run" in refusal(capsys, "train", *TINY, "-m", "seed=1,2", "output_dir=sweep")
    assert [path.name for path in cwd.rglob("*")] == ["sweep", "1", "checkpoints"]


def test_one_wandb_id_for_several_jobs_is_refused(capsys):
    assert "logger.group" in refusal(capsys, "train", "-m", *TINY, "seed=1,2", "logger=wandb", "+logger.id=a")


def test_each_job_under_ddp_has_one_folder_and_one_finished_wandb_run(faces, cwd, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "inherited")
    logger = "wandb" if importlib.util.find_spec("wandb") else "csv"
    line = [*TINY, f"data.root={faces}", "trainer.devices=2", "data.batch_size=3", f"logger={logger}"]
    status = main(["train", "--multirun", *line, "margin=arcface,cosface", "output_dir=a sweep"])
    printed = "".join(capfd.readouterr())
    assert status == 0, printed
    assert printed.count("Done in") == printed.count("Holding out") == 2
    assert "warning" not in printed.lower()
    runs = sorted(cwd.glob("*/*"))
    assert runs == [cwd / "a sweep" / "0", cwd / "a sweep" / "1"]
    for run, margin in zip(runs, ["arcface", "cosface"], strict=True):
        assert checkpoint(run)["fulgurite"]["settings"]["choices"]["margin"] == margin
        assert metrics(run)["step"] == 2 * (40 // 6)
        if logger == "wandb":
            assert [record.exit.exit_code for record in wandb_records(run) if record.HasField("exit")] == [0]
    if logger == "wandb":
        assert len({checkpoint(run)["fulgurite"]["wandb_id"] for run in runs} - {"inherited"}) == 2

    assert main(["eval", f"checkpoint={runs[0]}", "trainer=cpu", "logger=csv", "output_dir=alone"]) == 0
    assert metrics(cwd / "alone", "val/") == pytest.approx(metrics(runs[0], "val/"), abs=1e-5)
