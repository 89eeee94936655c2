import pytest
import torch

from ..support import needs_gpu
from .ranks import launch
from .sharded_checks import CHECKS, run

ALONE = ["sgd", "unsharded", "unsharded, unused", "sampling, unsharded", "float16 overflows", "exchange"]
TOGETHER = [name for name in CHECKS if name not in ("sampling, unsharded", "exchange")]
FUSED = [
    "sgd",
    "no positives, empty batch, sum",
    "none, own margins",
    "sub-centres, scale 128",
    "autocast",
    "autocast, accumulation, adamw",
    "autocast, torch's adamw",
    "sampling",
    "one rank overflows",
    "float16 overflows",
]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "checks"), [(1, ALONE), (2, TOGETHER), (3, TOGETHER)], ids="123")
def test_the_plain_path_equals_one_process(tmp_path, ranks, checks):
    launch(run, ranks, tmp_path / "store", "gloo", "torch", "cpu", checks)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are compiled, not interpreted")
@pytest.mark.parametrize(("ranks", "checks"), [(2, FUSED[2:]), (3, FUSED[:2])], ids="23")
def test_the_fused_path_equals_one_process(tmp_path, ranks, checks):
    launch(run, ranks, tmp_path / "store", "gloo", "triton", "cpu", checks)


@needs_gpu
def test_two_processes_on_one_gpu(tmp_path):
    checks = [*FUSED, "ranking", "checkpoint", "built before the group"]
    launch(run, 2, tmp_path / "store", "gloo", "triton", "cuda:0", checks, fresh=True)


@needs_gpu
def test_one_process_with_nccl(tmp_path):
    launch(run, 1, tmp_path / "store", "nccl", "triton", "cuda:0", ALONE, fresh=True)
