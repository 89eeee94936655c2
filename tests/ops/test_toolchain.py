"""A machine on which the kernels cannot run gets the plain path, and is told so once."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fulgurite.ops import backend

from ..support import needs_gpu
from .calls import CALLS, both_ways, make_call
from .machines import MACHINES, pretend

EVERY_OP_AND_TWO_RECIPES = """
import sys
from fulgurite.recipes.cli import main
from tests.ops.calls import CALLS, both_ways, make_call

for name in CALLS:
    for count in (1, 5):
        both_ways(*make_call(name, "cuda", count))
runs = "recipe=face backbone=iresnet18 compile=true", "recipe=wsddn cscm.start_batch=0 data.batch_size=1"
for number, settings in enumerate(runs):
    usual = ["logger=csv", "trainer.max_steps=3", f"output_dir={sys.argv[1]}/{number}"]
    assert main(["train", *settings.split(), *usual]) == 0
"""


@pytest.fixture(autouse=True)
def _nothing_known():
    caches = backend._check_gpu, backend._say_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def on_gpu(index):
    return SimpleNamespace(is_cuda=True, dtype=torch.float32, device=torch.device("cuda", index))


@pytest.mark.parametrize(("machine", "reason"), MACHINES.items())
def test_the_path_and_its_reason_for_two_gpus(monkeypatch, tmp_path, machine, reason):
    pretend(machine, monkeypatch, tmp_path)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert {backend.use_triton(on_gpu(index)) for index in (0, 0, 1)} == {reason is None}
    assert [reason in str(warning.message) for warning in said] == ([True] if reason else [])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("choice", ["torch", "triton"])
def test_a_chosen_path_is_taken_without_a_word(monkeypatch, tmp_path, choice):
    pretend("no compiler", monkeypatch, tmp_path)
    monkeypatch.setenv("FULGURITE_BACKEND", choice)
    assert backend.use_triton(on_gpu(0)) == (choice == "triton")


@pytest.mark.filterwarnings("ignore:Fulgurite takes")
@pytest.mark.parametrize(("machine", "expected"), [("Hopper", 1), ("wrong CC", -1)])
def test_the_first_check_may_come_inside_a_compiled_graph(monkeypatch, tmp_path, machine, expected):
    pretend(machine, monkeypatch, tmp_path)
    torch.compiler.reset()
    sign = torch.compile(
        lambda x: x if backend._runs_kernels(x.device) else -x, fullgraph=True, backend="eager"
    )
    assert sign(torch.ones(())) == expected


@pytest.mark.parametrize("name", CALLS)
def test_the_plain_path_has_no_batched_outer_product(monkeypatch, name):
    """On a GPU, torch itself runs that in Triton."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten.bmm.default or args[0].shape[2] > 1
            return op(*args, **kwargs or {})

    monkeypatch.setenv("FULGURITE_BACKEND", "torch")
    call = make_call(name, "cpu", count=1)
    with Watch():
        both_ways(*call)


@needs_gpu
def test_a_gpu_without_a_compiler_runs_every_op_and_trains(tmp_path):
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "FULGURITE_BACKEND")}
    env |= dict.fromkeys(("PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(tmp_path))
    command = [sys.executable, "-c", EVERY_OP_AND_TWO_RECIPES, str(tmp_path)]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert done.returncode == 0, said
    assert said.count("takes its plain torch path") == said.count("compile=true has no effect") == 1
