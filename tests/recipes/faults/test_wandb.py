import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from fulgurite._compat.wandb import read_records
from fulgurite.recipes.tracking.wandb_run import rows_held

from ..running import checkpoint, records_in
from .jobs import job, resume, rows

pytest.importorskip("wandb")


def parts(folder):
    return sorted(folder.glob("wandb/offline-run-*/run-*.wandb"), key=lambda file: file.parent.name)


def ids(folder):
    """A second start within the same second has a number after the id."""
    return [part.name.split("-")[3] for part in folder.glob("wandb/offline-run-*")]


def losses_in_wandb(folder):
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for part in parts(folder)
        for record in records_in(part)
    ]
    return [(row["trainer/global_step"], row["train/loss"]) for row in logged if "train/loss" in row]


def losses(folder):
    return [(int(row["step"]), float(row["train/loss"])) for row in rows(folder) if "train/loss" in row]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "batch", "action"),
    [
        ("face", 8, "kill"),
        ("classify", 5, "signal TERM group"),
        ("wsddn", 3, "kill"),
    ],
)
def test_a_resumed_run_is_the_same_run_with_each_step_once(recipe, batch, action, line, unbroken, folder):
    assert job(line(recipe, folder, "logger=wandb"), at="batch", n=batch, do=action).status != 0
    resume(folder)
    first, second = ids(folder)
    assert first == second == checkpoint(folder)["fulgurite"]["wandb_id"]
    assert all(map(records_in, parts(folder)))  # `wandb sync` would stop at an empty one
    assert losses_in_wandb(folder) == losses(unbroken(recipe))


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 50])
def test_a_sigterm_that_also_ends_wandb_still_saves(every, line, unbroken, folder):
    logging = f"trainer.log_every_n_steps={every}"
    status, output = job(line("face", folder, "logger=wandb", logging), at="batch", n=7, do="end wandb too")
    assert (status, checkpoint(folder)["global_step"]) == (143, 7), output
    resume(folder)
    assert losses_in_wandb(folder) == losses(unbroken("face", logging))


@pytest.mark.slow
def test_a_run_outlives_wandbs_process_and_makes_up_for_it(line, folder):
    status, output = job(line("wsddn", folder, "logger=wandb"), at="batch", n=2, do="end wandb")
    assert status == 0 and output.count("wandb's process has ended") == 1, output
    resume(folder)
    assert losses_in_wandb(folder) == losses(folder) and len(losses(folder)) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "steps", "words"),
    [([], [], "not sent again"), (["optimizer.lr=0.01"], [6, 7], "those steps twice")],
)
def test_steps_beyond_the_checkpoint_are_sent_again_only_if_they_differ(
    overrides, steps, words, line, folder, capsys
):
    assert job(line("face", folder, "logger=wandb"), at="batch", n=8, do="refuse").status == 1
    resume(folder, *overrides)
    assert [step for step, _ in losses_in_wandb(folder)] == [*range(1, 8), *steps, 8, 9, 10]
    assert words in capsys.readouterr().out


def test_under_a_sweeps_agent_the_swept_groups_values_are_recorded(line, folder, cwd):
    swept = {"margin": "arcface", "margin.scale": 16, "seed": 3}
    (cwd / "swept.yaml").write_text(json.dumps({key: {"value": value} for key, value in swept.items()}))
    agent = {
        "WANDB_SWEEP_ID": "sweep",
        "WANDB_RUN_ID": "trial",
        "WANDB_SWEEP_PARAM_PATH": str(cwd / "swept.yaml"),
    }
    overrides = ["logger=wandb", "trainer.max_steps=1", *(f"{key}={value}" for key, value in swept.items())]
    status, output = job(line("face", folder, *overrides), agent | {"WANDB_SILENT": "false"})
    assert status == 0 and "was locked" not in output and ids(folder) == ["trial"], output
    updates = [[*record.run.config.update, *record.config.update] for record in records_in(*parts(folder))]
    config = {item.key: json.loads(item.value_json) for update in updates for item in update}
    assert swept.items() | {("margin.m2", 0.5), ("margin.m3", 0)} == {
        (key, config[key]) for key in (*swept, "margin.m2", "margin.m3")
    }
    assert config["optimizer"]["lr"] == 0.1


def test_an_id_that_wandb_refuses_gets_words(line, folder):
    status, output = job(line("face", folder, "logger=wandb"), {"WANDB_RUN_ID": "a/b"})
    assert status == 1 and "Run ID" in output and "WANDB_ variables" in output and not folder.exists()


def test_on_a_full_disk_wandb_adds_no_traceback(line, folder):
    status, output = job(line("face", folder, "logger=wandb"), at="batch", n=7, do="limit 3000")
    assert status == 1 and output.splitlines()[-3].startswith("error: Cannot write")


@pytest.fixture
def finished(unbroken, folder):
    return shutil.copytree(unbroken("face", "logger=wandb"), folder, symlinks=True)


@pytest.mark.slow
def test_a_log_cut_off_in_a_record_is_mended_and_completed(finished):
    (part,) = parts(finished)
    ends = [end for _, end in read_records(part)]
    last = max(place for place, record in enumerate(records_in(part)) if "train/loss" in str(record.history))
    os.truncate(part, ends[last] - 3)
    assert len(losses_in_wandb(finished)) == 9
    resume(finished, "trainer.max_epochs=3")
    assert part.stat().st_size == ends[last - 1]
    assert losses_in_wandb(finished) == losses(finished)


def test_a_checkpoint_without_the_id_finds_it_in_the_folder(finished):
    content = checkpoint(finished)
    for key in ("wandb_id", "history_rows", "validation_due"):
        del content["fulgurite"][key]
    del content["fulgurite"]["settings"]["values"]["checkpoint_minutes"]
    torch.save(content, finished / "checkpoints" / "last.ckpt")
    resume(finished, "trainer.max_epochs=3")
    assert len(set(ids(finished))) == 1 and losses_in_wandb(finished) == losses(finished)


def test_the_id_outlives_wandbs_files_but_another_folder_is_another_run(finished, cwd):
    before = ids(finished)
    shutil.rmtree(finished / "wandb")
    resume(finished, "trainer.max_steps=11", "trainer.max_epochs=3")
    assert ids(finished) == before and [step for step, _ in losses_in_wandb(finished)] == [11]
    resume(finished, "trainer.max_steps=12", f"output_dir={cwd / 'fork'}")
    assert ids(cwd / "fork") != before


@pytest.mark.parametrize(
    ("summary", "held"), [({"history_row": 7}, 7), ({}, 0), ({"trainer/global_step": 40}, None)]
)
def test_online_the_servers_summary_says_what_arrived(summary, held):
    assert rows_held(SimpleNamespace(id="a", offline=False, summary=summary), []) == held
