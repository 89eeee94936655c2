"""``CenterSGD`` with its momentum in bfloat16."""

import copy
import io

import pytest
import torch
import torch.distributed as dist

from fulgurite import CenterSGD, MarginSoftmaxLoss
from fulgurite.kernels import margin_softmax as kernels
from fulgurite.optim.rounding import round_stochastically

from ..processes import start_processes
from ..support import needs_gpu, relative_error
from .twins import SGD, Twins


def kind(dtype=torch.bfloat16):
    return lambda head, **settings: CenterSGD(head, **settings, momentum_dtype=dtype), *SGD[1:]


def momentum(twins):
    return twins.optimizer.state[twins.head.centers]["momentum_buffer"]


@pytest.mark.parametrize("value", [1 + 2**-10, -3 - 2**-7, 1e-30, 2 - 2**-9])
def test_rounding_takes_the_two_neighbours_in_proportion(value):
    values = torch.full((100_000,), value)
    for salt in (torch.randn_like(values), 0.01 + 1e-9 * torch.arange(len(values))):
        rounded = round_stochastically(values, salt).double()
        low, high = rounded.unique().tolist()
        assert low < value < high and high - low <= abs(value) * 2**-7
        assert abs(rounded.mean() - value) < 0.006 * (high - low)  # four standard errors


def test_rounding_keeps_what_bfloat16_holds():
    values = torch.tensor([0, -0.0, 1.5, -(2.0**-130), torch.inf, -torch.inf, torch.nan, 0]).repeat(100)
    values.view(torch.int32)[7::8] = 0x7FFFFFFF  # a GPU's NaN
    rounded = round_stochastically(values, torch.randn_like(values))
    torch.testing.assert_close(rounded.float(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kernel_rounds_as_the_plain_path_does(device):
    centers = torch.randn(8, 64, device=device)
    centers[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    buffer, expected = torch.zeros_like(centers).bfloat16(), round_stochastically(0.3 * centers, centers)
    kernels.sgd.step_rows((centers, buffer, None), None, slice(0, 8), None, (0.1, 0.9, 0.3))
    torch.testing.assert_close(buffer, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("width", [64, 512])
def test_a_decay_too_small_for_bfloat16_is_not_lost(device, width):
    """Rounded to the nearest, 0.999 times the momentum would be the momentum again."""
    head = MarginSoftmaxLoss(4096 // width, width).to(device)
    optimizer = CenterSGD(head, lr=1e-3, momentum=0.999, momentum_dtype=torch.bfloat16)
    buffer = optimizer.state[head.centers]["momentum_buffer"] = torch.ones_like(head.centers).bfloat16()
    for _ in range(5):
        with torch.autocast(device.type, torch.bfloat16):
            loss = head(torch.ones(1, width, device=device), torch.tensor([0], device=device))
        (0 * loss).backward()
        optimizer.step()
    assert 1 - buffer.double().mean().item() == pytest.approx(1 - 0.999**5, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "accumulate"),
    [({}, 1), ({}, 2), ({"changes": {"nesterov": True}}, 1), ({"sub_centers": 2}, 1), ({"width": 512}, 1)],
)
def test_follows_torch(device, settings, accumulate):
    twins = Twins(device, kind(), classes=9, **settings)
    twins.train(3, accumulate, torch.bfloat16 if "width" in settings else None)
    expected = twins.twin_optimizers[0].state[twins.twin_centers]["momentum_buffer"]
    assert momentum(twins).dtype == torch.bfloat16 and relative_error(momentum(twins), expected) < 2e-2
    twins.assert_equal(2e-2 if "width" in settings else 5e-3)


@pytest.mark.parametrize("sparse", [True, False])
def test_follows_float32_under_sampling(device, sparse):
    moves = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        twins = Twins(device, kind(dtype), classes=40, sparse=sparse, sample_rate=0.3)
        twins.train(3)
        moves.append(twins.head.centers - twins.start)
    assert 0 < relative_error(*moves) < 5e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [19, 512])
def test_a_resumed_run_has_the_same_bits_whatever_the_generator(device, dtype, width):
    first, second = (Twins(device, kind(dtype), classes=9, width=width) for _ in range(2))
    first.train(1, autocast=torch.bfloat16)
    torch.save([x.state_dict() for x in (first.body, first.head, first.optimizer)], file := io.BytesIO())
    file.seek(0)
    for part, state in zip((second.body, second.head, second.optimizer), torch.load(file), strict=True):
        part.load_state_dict(state)
    batch = first.batch()
    for seed, twins in enumerate((first, second)):
        torch.manual_seed(seed)
        twins.loss(batch, torch.bfloat16).backward()
        twins.step()
    assert torch.equal(first.head.centers, second.head.centers)
    assert torch.equal(momentum(first), momentum(second))


@pytest.mark.parametrize(("saved", "loaded"), [(None, torch.bfloat16), (torch.bfloat16, None)])
def test_a_state_loads_into_the_other_dtype(saved, loaded):
    first, second = (Twins(torch.device("cpu"), kind(dtype), classes=9) for dtype in (saved, loaded))
    first.train(1)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert momentum(second).dtype == (loaded or torch.float32)
    assert torch.equal(momentum(second), momentum(first).to(momentum(second).dtype))


def _compare_sharded_with_whole(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    whole, head = MarginSoftmaxLoss(9, 19, scale=8), MarginSoftmaxLoss(9, 19, scale=8, sharded=True)
    head.load_state_dict(whole.state_dict())
    ours, theirs = (
        CenterSGD(head, lr=1e-3, momentum_dtype=torch.bfloat16),
        torch.optim.SGD(whole.parameters(), 1e-3, 0.9),
    )
    for _ in range(2):
        embeddings, labels = torch.randn(6, 19), torch.arange(6)
        (head(embeddings[rank::2], labels[rank::2]) + whole(embeddings, labels)).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    saved, expected = (each.state_dict()["state"][0]["momentum_buffer"] for each in (ours, theirs))
    expected = expected[list(head.local_classes)] if rank else expected
    assert saved.dtype == torch.bfloat16 and relative_error(saved, expected) < 1e-2
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_sharded_head_steps_and_gathers_it(tmp_path):
    start_processes(_compare_sharded_with_whole, (tmp_path / "store",), nprocs=2)


def test_a_copy_keeps_the_dtype():
    optimizer = copy.deepcopy(CenterSGD(MarginSoftmaxLoss(5, 3), lr=0.1, momentum_dtype=torch.bfloat16))
    optimizer.head(torch.ones(1, 3), torch.tensor([0])).backward()
    optimizer.step()
    assert optimizer.state[optimizer.head.centers]["momentum_buffer"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("centers", "dtype"),
    [(torch.float16, torch.float32), (torch.float16, torch.bfloat16), (torch.float64, torch.bfloat16)],
)
def test_the_centres_may_have_another_dtype(device, centers, dtype):
    head = MarginSoftmaxLoss(5, 3, scale=4).to(device, centers)
    twin, batch = copy.deepcopy(head).double(), (torch.randn(5, 3).to(device), torch.arange(5).to(device))
    optimizer = CenterSGD(head, lr=0.1, momentum_dtype=dtype)
    (head(*batch) + twin(*batch)).backward()
    optimizer.step()
    buffer = optimizer.state[head.centers]["momentum_buffer"]
    assert buffer.dtype == dtype and relative_error(buffer, twin.centers.grad) < 1e-2


def test_the_memory_check_counts_it_and_other_dtypes_are_refused(monkeypatch):
    monkeypatch.setattr("fulgurite.ops.margin_softmax.memory.capacity", lambda device: 5 * 3 * 6)
    head = MarginSoftmaxLoss(5, 3)
    CenterSGD(head, lr=0.1, momentum_dtype=torch.bfloat16)
    with pytest.raises(MemoryError):
        CenterSGD(head, lr=0.1)
    with pytest.raises(ValueError, match=r"momentum_dtype must be torch\.bfloat16.*float16"):
        CenterSGD(head, lr=0.1, momentum_dtype=torch.float16)


@needs_gpu
def test_a_cuda_graph_replays_the_bits_of_eager_steps():
    runs = []
    for captured in (False, True):
        torch.manual_seed(0)
        twins = Twins(torch.device("cuda"), kind(), width=512)
        batch, graph, stream = twins.batch(), torch.cuda.CUDAGraph(), torch.cuda.Stream()

        def step(twins=twins, batch=batch):
            with torch.autocast("cuda", torch.bfloat16):
                loss = twins.head(batch[0].repeat(1, 74)[:, :512], batch[1])
            loss.backward()
            twins.optimizer.step()

        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step()
        torch.cuda.synchronize()
        if captured:
            with torch.cuda.graph(graph, stream=stream):
                step()
        for _ in range(3):
            graph.replay() if captured else step()
        runs.append(momentum(twins))
    assert torch.equal(*runs)
