"""Two ranks that were started apart, as on two nodes: over gloo, and over NCCL on a single GPU."""

import signal

import pytest
import torch

from ...support import needs_fp8, needs_gpu
from ..running import checkpoint, history, refusal
from .jobs import job, side_by_side

# NCCL refuses two ranks on one GPU, unless each claims to be a host of its own.
NODES = [
    {"NODE_RANK": str(rank), "LOCAL_RANK": "0", "NCCL_HOSTID": f"node{rank}", "NCCL_IB_DISABLE": "1"}
    for rank in (0, 1)
]
ON_TWO = ("trainer.num_nodes=2", "trainer.devices=1", "data.batch_size=4")
# Small steps in float32, so that rounding does not grow into a difference.
STEADY = (
    "trainer.precision=32-true",
    "trainer.deterministic=true",
    "optimizer.lr=0.001",
    "schedule=constant",
)


def on_two_nodes(line, faults=(), environments=NODES):
    """The exit statuses, and all the output."""
    ended = side_by_side(line, [own | {"NVIDIA_TF32_OVERRIDE": "0"} for own in environments], faults)
    output = "\n".join(rank.output for rank in ended)
    assert "AccumulateGrad" not in output, output
    return [rank.status for rank in ended], output


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)], ids=["gloo", "nccl"])
def accelerator(request):
    return request.param


@pytest.fixture(scope="module")
def command(accelerator, line):
    common = (*ON_TWO, *STEADY, f"trainer.accelerator={accelerator}", "trainer.max_steps=4")
    return lambda folder, *overrides: line("face", folder, *common, *overrides)


@pytest.fixture(scope="module")
def sharded(command, accelerator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes") / "sharded"
    statuses, output = on_two_nodes(command(folder, "head.sharded=true"))
    assert statuses == [0, 0] and f"2 × {accelerator}" in output, output
    return folder


def weights_and_moments(folder):
    saved = torch.load(folder / "checkpoints" / "last.ckpt", map_location="cpu")
    return saved["state_dict"], saved["optimizer_states"][0]["state"]


@pytest.mark.slow
def test_sharded_equals_unsharded(command, sharded, folder):
    statuses, output = on_two_nodes(command(folder, "head.sharded=false"))
    assert statuses == [0, 0], output
    (weights, moments), (whole_weights, whole_moments) = map(weights_and_moments, (sharded, folder))
    torch.testing.assert_close(weights, whole_weights, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(moments, whole_moments, rtol=1e-3, atol=1e-3)
    assert history(sharded, "train/loss") == pytest.approx(history(folder, "train/loss"), rel=1e-4)


@pytest.mark.slow
def test_sigterm_to_one_rank_saves_a_run_that_resumes_on_two_ranks_or_one(command, sharded, folder, cwd):
    sigterm = {1: {"at": "batch", "n": 2, "do": "signal TERM self"}}
    statuses, output = on_two_nodes(command(folder, "head.sharded=true"), sigterm)
    assert statuses == [128 + signal.SIGTERM] * 2 and "last.ckpt holds step 2" in output, output
    weights, moments = weights_and_moments(folder)

    # Without gradient and decay, a step is the momentum's alone, whatever batch one rank draws.
    coasting = ["margin.scale=1e-20", "optimizer.weight_decay=0", "optimizer.momentum=0.5"]
    alone = ["trainer.num_nodes=1", "trainer.max_steps=3", "head.sharded=null", f"output_dir={cwd / 'one'}"]
    status, output = job(["train", f"resume={folder}", *alone, *coasting])
    assert status == 0 and "1 × " in output, output
    step = history(cwd / "one", "train/lr")[3] * moments[max(moments)]["momentum_buffer"] / 2
    assert step.abs().amax(1).min() > 1e-4
    centers = weights_and_moments(cwd / "one")[0]["head.centers"]
    torch.testing.assert_close(centers, weights["head.centers"] - step)

    statuses, output = on_two_nodes(["train", f"resume={folder}"])
    assert statuses == [0, 0], output
    torch.testing.assert_close(weights_and_moments(folder), weights_and_moments(sharded))


@pytest.mark.slow
def test_an_iresnet_trains_with_the_default_precision_and_acceleration(accelerator, line, folder):
    words = [word for word in line("face", folder, *ON_TWO) if not word.startswith("backbone.width")]
    overrides = ["backbone=iresnet18", f"trainer.accelerator={accelerator}", "trainer.max_steps=4"]
    statuses, output = on_two_nodes([*words, *overrides, "optimizer.lr=0.001"])
    assert statuses == [0, 0] and checkpoint(folder)["global_step"] == 4, output


@pytest.mark.slow
def test_reading_the_data_may_take_longer_than_the_timeout(line, folder):
    """These start the other ranks of their node themselves, so they have no LOCAL_RANK."""
    command = line("face", folder, *ON_TWO, "trainer.max_steps=1", "ddp_timeout_minutes=0.1")
    slow = {1: {"at": "reading", "do": "sleep 9"}}
    statuses, output = on_two_nodes(command, slow, [{"NODE_RANK": str(rank)} for rank in (0, 1)])
    assert statuses == [0, 0] and checkpoint(folder)["global_step"] == 1, output


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "action"), [(0, "refuse"), (1, "die")])
def test_a_rank_that_ends_while_reading_is_not_waited_for(rank, action, line, folder):
    statuses, output = on_two_nodes(line("face", folder, *ON_TWO), {rank: {"at": "reading", "do": action}})
    assert statuses[1 - rank] == 1 and "stops because another has ended" in output, output
    assert not folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["batch", "copy"], ids=["in a step", "in a save"])
def test_a_stuck_rank_runs_into_the_timeout(place, line, folder):
    command = line("face", folder, *ON_TWO, "ddp_timeout_minutes=0.05")
    statuses, output = on_two_nodes(command, {0: {"at": place, "do": "sleep 10"}})
    assert statuses == [1, 1] and "raise ddp_timeout_minutes" in output, output


def test_a_rank_that_never_starts_runs_into_the_timeout(line, folder):
    command = line("face", folder, *ON_TWO, "ddp_timeout_minutes=0.02")
    statuses, output = on_two_nodes(command, environments=NODES[:1])
    assert statuses == [1] and "The 2 ranks did not meet" in output, output


@pytest.mark.parametrize(("minutes", "words"), [("0", "above 0"), ("null", "a number"), ("long", "a number")])
def test_a_timeout_that_is_no_time_is_refused(minutes, words, line, folder, capsys):
    assert f"must be {words}" in refusal(capsys, *line("face", folder, f"ddp_timeout_minutes={minutes}"))


def test_torchrun_with_other_devices_is_refused(line, folder, monkeypatch, capsys):
    for name, value in {
        "TORCHELASTIC_RUN_ID": "a",
        "WORLD_SIZE": "4",
        "RANK": "0",
        "LOCAL_RANK": "0",
    }.items():
        monkeypatch.setenv(name, value)
    assert "world size (4)" in refusal(capsys, *line("face", folder, "trainer.devices=2"))


@needs_gpu
@pytest.mark.parametrize(
    "extra",
    ["trainer.accumulate_grad_batches=2", pytest.param("backbone.precision=fp8", marks=needs_fp8)],
)
def test_two_nccl_ranks_replay_graphs_by_default_and_end_as_without_them(line, cwd, extra):
    def run(name, *overrides):
        words = line("face", cwd / name, *ON_TWO, "trainer.max_steps=4", "trainer.deterministic=true")
        words = [word for word in words if not word.startswith(("backbone=", "backbone.width", "trainer="))]
        statuses, output = on_two_nodes([*words, "backbone=iresnet18", "trainer=gpu", extra, *overrides])
        assert statuses == [0, 0] and "2 × cuda" in output and "fused kernels" in output, output
        return "Replaying the backbone" in output

    assert run("replayed") and not run("eager", "cuda_graphs=false")
    torch.testing.assert_close(
        *(weights_and_moments(cwd / name) for name in ("replayed", "eager")), rtol=0, atol=0
    )
