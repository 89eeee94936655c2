"""What holds for every op, on both paths."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from fulgurite.ops import backend

from ..support import needs_gpu, relative_error, scattered
from .calls import CALLS, both_ways, make_call

each_op = pytest.mark.parametrize("name", CALLS)
with_and_without_autocast = pytest.mark.parametrize("autocast", [False, True])


@each_op
def test_any_strides(name, device):
    call, inputs = make_call(name, device)
    strided = [scattered(x.detach()).requires_grad_(x.requires_grad) for x in inputs]
    assert_close(both_ways(call, strided), both_ways(call, inputs), atol=1e-4, rtol=1e-4)


@each_op
def test_empty_batches(name, device):
    results = both_ways(*make_call(name, device, count=0))
    assert results[0].shape[:1] in [(), (0,)]
    assert not any(result.any() for result in results)


@pytest.mark.slow
@each_op
@with_and_without_autocast
def test_inputs_are_untouched_and_a_second_run_gives_the_same_bits(name, device, autocast):
    call, inputs = make_call(name, device, count=300 if device.type == "cuda" else 5)
    before = [x.clone() for x in inputs]
    with torch.autocast(device.type, enabled=autocast):
        assert_close(both_ways(call, inputs), both_ways(call, inputs), atol=0, rtol=0)
    assert_close(inputs, before, atol=0, rtol=0)


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(name, device, dtype):
    call, inputs = make_call(name, device)
    with torch.autocast(device.type, dtype):
        results = both_ways(call, inputs)
    for result, expected in zip(results, both_ways(call, inputs), strict=True):
        assert result.dtype == expected.dtype
        assert relative_error(result, expected) < 2e-2


@pytest.mark.parametrize("name", [name for name in CALLS if not name.startswith(("augment", "cscm"))])
def test_a_second_backward_gives_the_same_gradient(name, device):
    call, inputs = make_call(name, device)
    total = call(*inputs).sum()
    first = torch.autograd.grad(total * 3, inputs[0], retain_graph=True)[0]
    kept = first.clone()
    assert_close(torch.autograd.grad(total, inputs[0])[0] * 3, kept, atol=1e-4, rtol=1e-4)
    assert torch.equal(first, kept)


@pytest.mark.slow
@each_op
def test_compiles_as_one_graph_for_any_batch_size(name, device):
    torch.compiler.reset()
    call, _ = make_call(name, device)
    # On the CPU, only the kernels' custom ops need tracing beyond Dynamo's.
    on_cpu = "aot_eager" if os.environ["FULGURITE_BACKEND"] == "triton" else "eager"
    compiled = torch.compile(call, fullgraph=True, backend="inductor" if device.type == "cuda" else on_cpu)
    with torch._dynamo.config.patch(recompile_limit=2):
        for count in (5, 6, 8):
            inputs = make_call(name, device, count)[1]
            assert_close(both_ways(compiled, inputs), both_ways(call, inputs), atol=2e-4, rtol=2e-4)


@needs_gpu
@each_op
@with_and_without_autocast
def test_never_waits_for_the_gpu(name, device, autocast):
    call, inputs = make_call(name, device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", enabled=autocast):
            results = both_ways(call, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


@needs_gpu
@each_op
@with_and_without_autocast
def test_cuda_graphs(name, device, autocast):
    call, inputs = make_call(name, device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.autocast("cuda", enabled=autocast, cache_enabled=False):
        with torch.cuda.stream(stream):
            both_ways(call, inputs)
        with torch.cuda.graph(graph, stream=stream):
            results = both_ways(call, inputs)
        for static, fresh in zip(inputs, make_call(name, device)[1], strict=True):
            static.detach().copy_(fresh.detach())
        graph.replay()
        assert_close(results, both_ways(call, inputs))


@needs_gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("combined_margin(x, labels)", "a label is not below the number of classes"),
        ("margin_softmax_loss(x, x, labels)", "a label is not below the number of classes"),
        ("svm_loss(x, labels)", "a label is not below the number of classes"),
        ("cscm_weights(x[None, None], x[:1, :1], x[:1, :1], x.repeat(1, 2)[:, :5])", "index of an image"),
    ],
)
def test_an_index_out_of_range_trips_a_worded_assert(monkeypatch, backend, call, words):
    monkeypatch.setenv("FULGURITE_BACKEND", backend)
    code = "import torch; from fulgurite.functional import *;"
    code += f"x, labels = torch.ones(3, 3).cuda(), torch.tensor([0, 3, 1]).cuda(); print({call})"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert run.returncode != 0
    assert words in run.stdout + run.stderr


@pytest.mark.parametrize("name", ["CombinedMargin", "MarginSoftmaxLoss", "SVMLoss", "SmoothL1Loss"])
def test_the_kernels_refuse_a_second_derivative(name, monkeypatch):
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    call, inputs = make_call(name, "cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(call(*inputs).sum(), inputs[0], create_graph=True)


@needs_gpu
@each_op
def test_a_repeated_call_at_another_alignment(name):
    call, inputs = make_call(name, "cuda", count=16)
    expected = both_ways(call, inputs)
    shifted = [x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x.detach()) for x in inputs]
    shifted = [x.requires_grad_(old.requires_grad) for x, old in zip(shifted, inputs, strict=True)]
    assert_close(both_ways(call, shifted), expected, atol=1e-4, rtol=1e-4)


def test_the_choice_of_path(monkeypatch):
    tensor = torch.zeros(1)
    monkeypatch.delenv("FULGURITE_BACKEND", raising=False)
    assert not backend.use_triton(tensor)
    assert not torch.cuda.is_available() or backend.use_triton(tensor.cuda())
    monkeypatch.setenv("FULGURITE_BACKEND", "cuda")
    with pytest.raises(ValueError, match="FULGURITE_BACKEND is 'cuda'"):
        backend.use_triton(tensor)
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        backend.use_triton(tensor)
