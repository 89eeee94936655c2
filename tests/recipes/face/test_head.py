import shutil

import pytest
import torch

from fulgurite import MarginSoftmaxLoss
from fulgurite.recipes.checkpoints.checkpoint import AtomicCheckpointIO
from fulgurite.recipes.cli import main
from fulgurite.recipes.face import head
from fulgurite.recipes.face.task import FaceTask

from ..running import TINY, checkpoint, history, refusal, train

pytestmark = pytest.mark.usefixtures("cwd")

# Each has a key without a counterpart, at torch's default, which leaves everything to torch's optimizer.
PLAIN = {"sgd": "+optimizer.dampening=0", "adamw": "+optimizer.amsgrad=false"}


def state(run):
    saved = checkpoint(run)
    return saved["state_dict"], saved["optimizer_states"][0]["state"]


def groups(run):
    return checkpoint(run)["optimizer_states"][0]["param_groups"]


def assert_same_within_rounding(run, reference):
    torch.testing.assert_close(state(run), state(reference), rtol=1e-3, atol=1e-4)


@pytest.fixture
def draws(monkeypatch):
    """The classes of each head that is drawn, and whether the Trainer had started by then."""
    seen, started, draw, setup = [], [], MarginSoftmaxLoss.reset_parameters, FaceTask.setup

    def recording(module):
        if not module.centers.is_meta and module.num_classes > 2:
            seen.append((module.num_classes, bool(started)))
        draw(module)

    monkeypatch.setattr(MarginSoftmaxLoss, "reset_parameters", recording)
    monkeypatch.setattr(FaceTask, "setup", lambda task, stage: started.append(1) or setup(task, stage))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "overrides"),
    [
        ("sgd", ["optimizer.nesterov=true", "optimizer.momentum=0.7", "trainer.accumulate_grad_batches=2"]),
        ("sgd", ["optimizer.fused=true", "optimizer.weight_decay=0.3", "margin=magface"]),
        ("adamw", ["optimizer.betas=[0.5,0.8]", "optimizer.eps=0.01", "optimizer.weight_decay=3"]),
    ],
)
def test_the_optimizers_keys_mean_what_they_do_to_torch(optimizer, overrides, faces, cwd):
    line = [f"optimizer={optimizer}", "trainer.max_steps=3", "trainer.precision=64-true", *overrides]
    ours, plain = train(faces, cwd / "ours", *line), train(faces, cwd / "plain", *line, PLAIN[optimizer])
    assert (len(groups(ours)), len(groups(plain))) == (2, 1)
    torch.testing.assert_close(state(ours), state(plain))
    for column in ("train/loss", "train/accuracy", "train/lr"):
        assert history(ours, column) == pytest.approx(history(plain, column))


def test_a_loss_scaler_reaches_the_centres_and_skips_their_step(faces, cwd, monkeypatch):
    setup, step = FaceTask.setup, FaceTask.training_step

    def scaled(task, stage):  # as 16-mixed does on a GPU
        task.trainer.precision_plugin.scaler = torch.amp.GradScaler("cpu")
        setup(task, stage)

    def overflowing(task, batch):
        outputs = step(task, batch)
        if task.trainer.fit_loop.total_batch_idx == 0:
            outputs["loss"].register_hook(lambda gradient: gradient * torch.inf)
        return outputs

    monkeypatch.setattr(FaceTask, "setup", scaled)
    monkeypatch.setattr(FaceTask, "training_step", overflowing)
    line = ["trainer.precision=bf16-mixed", "trainer.max_epochs=1", "trainer.limit_train_batches=2"]
    ours, plain = train(faces, cwd / "ours", *line), train(faces, cwd / "plain", *line, PLAIN["sgd"])
    assert checkpoint(ours)["MixedPrecision"]["scale"] == 2**15
    assert_same_within_rounding(ours, plain)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", PLAIN)
def test_a_checkpoint_of_one_torch_group_resumes_with_its_moments(optimizer, faces, cwd):
    plain = train(faces, cwd / "plain", f"optimizer={optimizer}", PLAIN[optimizer], "trainer.max_steps=4")
    content = checkpoint(plain)
    settings = content["fulgurite"]["settings"]
    later = ("head.", PLAIN[optimizer][1:].partition("=")[0])
    settings["values"] = {
        key: value for key, value in settings["values"].items() if not key.startswith(later)
    }
    content["fulgurite"]["format"] = 1
    assert len(groups(plain)) == 1
    torch.save(content, "released.ckpt")

    line = ["trainer.max_steps=6", "optimizer.lr=0.002"]
    assert main(["train", "resume=released.ckpt", "output_dir=ours", *line]) == 0
    assert main(["train", f"resume={plain}", *line]) == 0
    assert (len(groups(cwd / "ours")), len(groups(plain))) == (2, 1)
    assert_same_within_rounding(cwd / "ours", plain)


def test_a_mapped_checkpoint_outlives_its_replacement_and_is_never_written_to(trained, cwd):
    file, io = shutil.copy(trained / "checkpoints" / "last.ckpt", cwd), AtomicCheckpointIO()
    io.load_checkpoint(file)["state_dict"]["head.centers"].zero_()
    mapped = io.load_checkpoint(file)
    io.save_checkpoint({}, file)
    torch.testing.assert_close(mapped["state_dict"], checkpoint(trained)["state_dict"], rtol=0, atol=0)


def test_sampling_leaves_the_other_centres_alone(faces, cwd):
    line = ["trainer.max_steps=1", "data.batch_size=2", "head.sample_rate=0.5"]
    run = train(faces, cwd / "run", *line)
    _, moments = state(run)
    assert moments[max(moments)]["momentum_buffer"].any(1).sum() == 4


@pytest.mark.slow
def test_a_resumed_run_may_change_the_momentums_dtype(faces, cwd):
    run, dtypes = train(faces, cwd / "run", "trainer.max_steps=1"), []
    for steps, line in enumerate((["head.momentum_dtype=bfloat16"], [], ["head.momentum_dtype=float32"]), 2):
        assert main(["train", f"resume={run}", f"trainer.max_steps={steps}", *line]) == 0
        _, moments = state(run)
        dtypes.append(moments[max(moments)]["momentum_buffer"].dtype)
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32]


def test_the_margin_warms_up(faces, cwd, monkeypatch):
    seen, step = [], FaceTask.training_step
    monkeypatch.setattr(
        FaceTask, "training_step", lambda task, batch: seen.append(task.head.strength) or step(task, batch)
    )
    train(faces, cwd / "run", "head.warmup_epochs=0.8", "trainer.max_steps=6")
    assert seen == pytest.approx([0, 0.25, 0.5, 0.75, 1, 1])


@pytest.mark.parametrize(("most", "waits"), [(8 * 9, False), (8 * 9 - 1, True)])
def test_a_large_head_is_drawn_only_once_its_device_is_set_up(most, waits, draws, faces, cwd, monkeypatch):
    monkeypatch.setattr(head, "_MAX_HOST_NUMEL", most)
    train(faces, cwd / "run", "trainer.max_steps=1")
    assert draws == [(8, waits)]


def test_eval_needs_no_room_for_centres_and_draws_none(trained, draws, monkeypatch):
    monkeypatch.setattr(head, "capacity", lambda device: 1)
    assert main(["eval", f"checkpoint={trained}", "trainer=cpu", "logger=csv"]) == 0
    assert draws == []


@pytest.mark.parametrize(
    ("overrides", "needed", "cure"),
    [
        ([], "8 identities need 576.0 GiB", "at least 6 machines"),
        (["data.val_root={faces}"], "12 identities need 864.0 GiB", "backbone.embedding_size"),
        (["trainer.devices=3"], "216.0 GiB on each device", "trainer.num_nodes"),
        (["trainer.devices=3", "head.sharded=false"], "1,152.0 GiB", "Leave out head.sharded=false"),
        (["head.momentum_dtype=float32"], "576.0 GiB", "head.momentum_dtype=bfloat16"),
        (["head.momentum_dtype=bfloat16"], "432.0 GiB", "at least 5 machines"),
        (["optimizer=adamw"], "864.0 GiB", "optimizer=sgd"),
        (["margin=subcenter"], "1,728.0 GiB", "margin.sub_centers"),
        ([PLAIN["sgd"]], "864.0 GiB", "Leave out +optimizer.dampening"),
    ],
)
def test_a_head_that_cannot_fit_is_refused_before_any_decoding(
    overrides, needed, cure, faces, cwd, draws, capsys, monkeypatch
):
    cost = head.training_bytes
    monkeypatch.setattr(head, "training_bytes", lambda *arguments: cost(*arguments) * 2**30)
    monkeypatch.setattr(head, "capacity", lambda device: 100 * 2**30)
    monkeypatch.delattr("fulgurite.recipes.data.loading.module.map_images")
    line = [*TINY, f"data.root={faces}", *(override.format(faces=faces) for override in overrides)]
    message = refusal(capsys, "train", *line)
    assert needed in message and cure in message
    assert draws == [] and list(cwd.iterdir()) == []


def test_a_sharded_head_that_could_never_be_saved_is_refused(faces, capsys, monkeypatch):
    monkeypatch.setattr(head, "training_bytes", lambda *_: 0)
    monkeypatch.setattr(head, "capacity", lambda device: 100)
    assert "never be saved" in refusal(capsys, "train", *TINY, f"data.root={faces}", "trainer.devices=3")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["head.sample_rate=0"], "must be above 0 and at most 1"),
        (["head.sample_rate=10%"], "head.sample_rate=10% must be a number"),
        (["head.warmup_epochs=-1"], "head.warmup_epochs=-1"),
        (["head.sharded=2"], "head.sharded=2 must be true or false"),
        (["head.momentum_dtype=bf16"], "bfloat16"),
        (["head.momentum_dtype=bfloat16", "optimizer=adamw"], "needs CenterSGD, which this optimizer"),
        (["+head.rate=0.1"], "head.rate is not a setting"),
        (["+margin.sample_rate=0.1"], "Did you mean head.sample_rate?"),
        (["trainer.devices=9"], "8 identities cannot occupy 9 devices"),
        (["trainer.devices=2", "head.sharded=true", PLAIN["sgd"]], "+optimizer.dampening"),
    ],
)
def test_mistakes_name_their_key(overrides, words, faces, capsys):
    assert words in refusal(capsys, "train", *TINY, f"data.root={faces}", *overrides)
