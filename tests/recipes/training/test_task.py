import pytest
import torch

from fulgurite import MarginSoftmaxLoss
from fulgurite.recipes.face.task import FaceTask
from fulgurite.recipes.training.trainer import precision_of

from ..running import checkpoint, history, metrics, train


def gradient_norms(faces, folder, *overrides):
    """The backbone's and the centres' gradient norm, which one step without decay leaves as momentum."""
    run = train(faces, folder, "trainer.max_steps=1", "optimizer.weight_decay=0", *overrides)
    states = checkpoint(run)["optimizer_states"][0]["state"]
    *backbone, centres = (states[place]["momentum_buffer"] for place in sorted(states))
    return torch.nn.utils.get_total_norm(backbone).item(), centres.norm().item()


def test_only_the_backbone_is_clipped(faces, tmp_path):
    free = gradient_norms(faces, tmp_path / "free", "trainer.gradient_clip_val=null")
    assert min(free) > 5
    assert gradient_norms(faces, tmp_path / "clipped") == pytest.approx((5, free[1]), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "steps"),
    [(["trainer.max_epochs=3"], [10, 15]), (["trainer.max_epochs=9", "trainer.max_steps=13"], [10, 13])],
)
def test_the_last_step_is_always_validated_and_saved(overrides, steps, faces, tmp_path):
    run = train(faces, tmp_path, "trainer.check_val_every_n_epoch=2", *overrides)
    assert list(history(run, "val/accuracy")) == steps
    assert (
        checkpoint(run)["global_step"] == metrics(run)["step"] == max(history(run, "train/loss")) == steps[-1]
    )


@pytest.mark.slow
def test_accuracy_is_computed_on_logging_steps_only(faces, tmp_path, monkeypatch):
    calls, predict = [], MarginSoftmaxLoss.predict
    monkeypatch.setattr(MarginSoftmaxLoss, "predict", lambda *args: calls.append(1) or predict(*args))
    run = train(faces, tmp_path, "trainer.log_every_n_steps=4")
    assert list(history(run, "train/accuracy")) == [4, 8, 10]
    assert len(calls) == 3


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16-mixed"), (False, "16-mixed")])
def test_a_gpu_gets_mixed_precision_unless_told_otherwise(native, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    assert precision_of({"accelerator": "auto", "precision": None}) == expected
    assert precision_of({"accelerator": "auto", "precision": 32}) == 32
    assert precision_of({"accelerator": "cpu", "precision": None}) == "32-true"


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_the_fast_path_is_taken(precision, dtype, faces, tmp_path, monkeypatch):
    cuda, seen, step = torch.cuda.is_available(), [], FaceTask.training_step
    if precision == "16-mixed" and not cuda:
        pytest.skip("fp16 autocast needs a GPU")

    def recording(task, batch):
        images, last = batch[0], torch.channels_last
        layout = images.is_contiguous(memory_format=last) and next(task.parameters()).is_contiguous(
            memory_format=last
        )
        fused = bool(task.trainer.optimizers[0].backbone.defaults["fused"])
        seen.append((images.dtype, images.is_cuda, layout, fused))
        return step(task, batch)

    monkeypatch.setattr(FaceTask, "training_step", recording)
    run = train(faces, tmp_path, f"trainer={'gpu' if cuda else 'cpu'}", f"trainer.precision={precision}")
    assert set(seen) == {(dtype, cuda, True, cuda and dtype == torch.bfloat16)}
    assert 0 <= metrics(run)["val/accuracy"] <= 1
