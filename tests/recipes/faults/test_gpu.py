"""The faults that go another way on a GPU, with the fused backbone replayed from CUDA graphs."""

import pytest
import torch

from ...support import needs_fp8, needs_gpu
from ..running import checkpoint, refusal
from .jobs import job

pytestmark = needs_gpu


@pytest.fixture
def gpu_line(line):
    def gpu_line(folder, *overrides):
        words = line("face", folder)
        words = [word for word in words if not word.startswith(("backbone=", "backbone.width", "trainer="))]
        return [*words, "backbone=iresnet18", "trainer=gpu", "trainer.deterministic=true", *overrides]

    return gpu_line


@pytest.mark.parametrize("precision", ["null", pytest.param("fp8", marks=needs_fp8)])
def test_a_stopped_run_resumes_to_the_same_weights(gpu_line, cwd, precision):
    cut, whole = (gpu_line(cwd / name, f"backbone.precision={precision}") for name in ("cut", "whole"))
    status, output = job(cut, at="batch", n=3, do="signal TERM group")
    assert status == 143 and "fused kernels" in output and "CUDA graphs" in output, output
    assert job(["train", f"resume={cwd / 'cut'}"]).status == job(whole).status == 0
    torch.testing.assert_close(*(checkpoint(cwd / name)["state_dict"] for name in ("cut", "whole")))


def test_too_large_a_rate_is_named(gpu_line, folder):
    status, output = job(gpu_line(folder, "optimizer.lr=1e30", "trainer.log_every_n_steps=4"))
    assert status == 1 and "The loss is nan at step" in output and "optimizer.lr" in output, output
    assert not list(folder.glob("checkpoints/*"))


def test_running_out_of_memory_names_the_settings(gpu_line, folder, capsys):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.get_device_properties(0).total_memory)
    try:
        message = refusal(
            capsys, *gpu_line(folder, "data.image_size=[448,448]", "trainer.deterministic=false")
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "The GPU is out of memory" in message and "data.batch_size (now 8)" in message
