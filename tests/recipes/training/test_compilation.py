import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fulgurite.recipes.backbones import IResNet
from fulgurite.recipes.training import acceleration
from fulgurite.recipes.training.compilation import compile_for_training

from ...ops.machines import MACHINES, pretend
from ..running import checkpoint, train


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that were captured. They run as they are, since generating code takes minutes on a CPU."""
    captured = []

    def backend(graph, _):
        captured.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    with torch._dynamo.config.patch(recompile_limit=8, optimize_ddp=True):
        yield captured


@pytest.mark.slow
def test_blocks_of_one_shape_share_a_graph_and_evaluation_adds_none(graphs):
    plain = IResNet(34, embedding_size=5, image_size=(19, 17))
    compile_for_training(compiled := copy.deepcopy(plain))
    images = torch.randn(3, 3, 19, 17)
    for net in (plain, compiled):
        net(images)[0].sum().backward()
    assert len(graphs) == 1 + 8
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict())
    torch.testing.assert_close(compiled.conv1.weight.grad, plain.conv1.weight.grad)
    torch.testing.assert_close(compiled.eval()(images[:1]), plain.eval()(images[:1]))
    assert len(graphs) == 1 + 8


@pytest.mark.slow
def test_a_run_compiles_when_asked_and_ends_alike(graphs, trained, faces, tmp_path):
    train(faces, tmp_path / "unasked", "trainer.max_steps=1")
    assert not graphs
    run = train(faces, tmp_path / "asked", "compile=true")
    assert len(graphs) == 1
    torch.testing.assert_close(checkpoint(run)["state_dict"], checkpoint(trained)["state_dict"])


@pytest.mark.parametrize("asked", [None, True])
@pytest.mark.parametrize("machine", MACHINES)
def test_a_long_run_compiles_only_where_it_can(monkeypatch, tmp_path, caplog, machine, asked):
    pretend(machine, monkeypatch, tmp_path)
    monkeypatch.setattr(acceleration, "compile_for_training", (compiled := []).append)
    net = torch.nn.Linear(1, 1)
    task = SimpleNamespace(backbone=net, modules=net.modules, device=torch.device("cuda", 0))
    run = SimpleNamespace(
        estimated_stepping_batches=6000, global_step=0, accumulate_grad_batches=1, world_size=1
    )
    acceleration.Acceleration({"compile": asked}).on_train_start(run, task)
    able = machine in ("Hopper", "Turing") or (machine == "ROCm" and asked is True)
    assert bool(compiled) == able
    assert caplog.text.count("compile=true has no effect") == (asked is True and not able)


def test_a_cpu_run_without_a_compiler_trains_eagerly(graphs, monkeypatch, caplog, faces, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    train(faces, tmp_path / "run", "compile=true", "trainer.max_steps=1")
    assert not graphs and "no C++ compiler" in caplog.text
