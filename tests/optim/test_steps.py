import copy
import gc
import io

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fulgurite import CenterSGD, MarginSoftmaxLoss
from fulgurite.ops.margin_softmax import chunk_loop
from fulgurite.ops.margin_softmax.low_rank_grad import PendingGradients

from ..support import needs_gpu, relative_error
from .twins import ADAMW, SGD, Twins

each_kind = pytest.mark.parametrize("kind", [SGD, ADAMW], ids=["sgd", "adamw"])
each_precision = pytest.mark.parametrize("autocast", [None, torch.bfloat16])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunk_loop, "_CHUNK_BYTES", 1)


@pytest.mark.slow
@each_kind
@each_precision
@pytest.mark.parametrize("accumulate", [1, 2])
def test_equals_torch_over_several_chunks(device, small_chunks, kind, autocast, accumulate):
    twins = Twins(device, kind)
    twins.train(2, accumulate, autocast)
    twins.assert_equal(2e-2 if autocast else 1e-4)


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(st.sampled_from([2, 17, 128]), st.sampled_from([3, 64, 65])),
    changes=st.sampled_from([{}, {"momentum": 0.0}, {"nesterov": True}, {"weight_decay": 0.0}]),
    head=st.sampled_from([{}, {"scale": 70.0, "m3": 0.2}, {"sub_centers": 3}]),
)
def test_equals_torch_on_any_shape(device, shape, changes, head):
    torch.manual_seed(sum(shape))
    twins = Twins(device, SGD, *shape, changes | {"lr": 1e-3}, **head)
    twins.train(2)
    twins.assert_equal(1e-3)


def test_a_scheduler_reaches_both_optimizers(device):
    twins = Twins(device, classes=9)
    options = {"max_lr": 0.05, "total_steps": 6}  # it cycles the momentum too
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(each, **options)
        for each in (twins.optimizer, *twins.twin_optimizers)
    ]
    for _ in range(4):
        twins.train(1)
        for scheduler in schedulers:
            scheduler.step()
    twins.assert_equal()


@each_kind
@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_scaler_unscales_and_skips_and_clipping_takes_the_backbone_only(device, kind, clip):
    twins, scaler = Twins(device, kind, classes=9), torch.amp.GradScaler(device.type, init_scale=3000.0)
    for overflows in (False, True, False):
        batch = twins.batch()
        scaler.scale(twins.loss(batch) * (torch.inf if overflows else 1)).backward()
        if clip:
            scaler.unscale_(twins.optimizer)
            everything = [p for group in twins.optimizer.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(everything, 0.1)
        scaler.step(twins.optimizer)
        scaler.update()
        twins.body.zero_grad()  # not the optimizer's, which would also drop the skipped gradient
        if not overflows:
            twins.twin_loss(batch).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(twins.twin_body.parameters(), 0.1)
            twins.step()
    assert scaler.get_scale() == 1500
    twins.assert_equal()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_scaler_sees_the_centres_overflow_without_a_backbone(device):
    head, scaler = MarginSoftmaxLoss(5, 3).to(device), torch.amp.GradScaler(device.type)
    optimizer, before = CenterSGD(head, lr=0.1), head.centers.clone()
    for factor in (torch.inf, 1):
        scaler.scale(
            factor * head(torch.ones(2, 3, device=device), torch.tensor([0, 1], device=device))
        ).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert torch.equal(head.centers, before) == (factor != 1) and head.centers.isfinite().all()


@each_kind
def test_a_saved_state_continues_to_the_same_bits(device, kind):
    first, second = Twins(device, kind, classes=9), Twins(device, kind, classes=9, changes={"lr": 5.0})
    first.train(2, autocast=torch.bfloat16)
    torch.save(
        [part.state_dict() for part in (first.body, first.head, first.optimizer)], file := io.BytesIO()
    )
    file.seek(0)
    for part, state in zip((second.body, second.head, second.optimizer), torch.load(file), strict=True):
        part.load_state_dict(state)
    assert second.optimizer.param_groups[1] is second.optimizer.backbone.param_groups[0]
    for twins in (first, second):
        torch.manual_seed(1)
        twins.train(1, autocast=torch.bfloat16)
    torch.testing.assert_close(first.head.centers, second.head.centers, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(first.body.weight, second.body.weight, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize(("accumulate", "sub_centers"), [(1, 1), (1, 2), (2, 1)])
def test_sampling_moves_only_the_sampled_rows_as_torch_would(
    device, small_chunks, kind, accumulate, sub_centers
):
    twins = Twins(device, kind, classes=400, sample_rate=0.4, sub_centers=sub_centers)
    for _ in range(2):
        touched = torch.zeros_like(twins.start[:, 0], dtype=torch.bool)
        for _ in range(accumulate):
            twins.loss(batch := twins.batch()).backward()
            index = PendingGradients.of(twins.head.centers).parts[-1].loop.rows.index
            chosen = torch.zeros_like(touched).index_fill(0, index, True)
            classes = chosen[::sub_centers]
            assert classes.sum() == 160 and classes[batch[1][batch[1] >= 0]].all()
            twins.twin_loss(batch, classes).backward()
            touched |= chosen
        state = twins.twin_optimizers[0].state[twins.twin_centers]
        before, ours = copy.deepcopy(state | {"centers": twins.twin_centers.data}), twins.head.centers.clone()
        twins.step()
        for name, value in (state | {"centers": twins.twin_centers.data}).items():
            if value.dim():
                value[~touched] = before[name][~touched] if name in before else 0
        assert torch.equal((twins.head.centers != ours).any(1), touched)
    twins.assert_equal()


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize(("accumulate", "sub_centers"), [(1, 1), (2, 2)])
def test_sampling_without_sparse_updates_equals_torch_on_all_rows(device, kind, accumulate, sub_centers):
    twins = Twins(device, kind, classes=40, sparse=False, sample_rate=0.3, sub_centers=sub_centers)
    for _ in range(3):
        for _ in range(accumulate):
            twins.loss(batch := twins.batch()).backward()
            index = PendingGradients.of(twins.head.centers).parts[-1].loop.rows.index
            twins.twin_loss(
                batch, torch.isin(torch.arange(40, device=device), index // sub_centers)
            ).backward()
        twins.step()
    twins.assert_equal()


@each_kind
def test_another_loss_on_the_centres_adds_its_gradient(device, kind):
    twins = Twins(device, kind, classes=9)
    for with_head in (1, 0):
        batch = twins.batch()
        (twins.head.centers.pow(3).sum() + (twins.loss(batch) if with_head else 0)).backward()
        (twins.twin_centers.pow(3).sum() + (twins.twin_loss(batch) if with_head else 0)).backward()
        twins.step()
    twins.assert_equal()


@pytest.mark.parametrize("through_data", [False, True])
def test_centres_changed_between_steps_are_the_ones_used(device, through_data):
    twins = Twins(device, classes=21)
    twins.train(1, autocast=torch.bfloat16)
    with torch.no_grad():
        (twins.head.centers.data if through_data else twins.head.centers).copy_(twins.twin_centers.normal_())
    batch = twins.batch()
    assert relative_error(twins.loss(batch, torch.bfloat16), twins.twin_loss(batch)) < 2e-3


def test_only_backward_passes_that_reach_the_centres_count(device):
    twins = Twins(device, classes=9)
    torch.autograd.grad(twins.loss(twins.batch()), twins.body.weight)
    twins.loss(twins.batch()).backward()
    twins.optimizer.zero_grad()
    twins.head(torch.ones(0, 19, device=device), torch.ones(0, dtype=torch.long, device=device))
    inputs, labels = twins.batch()
    twins.loss((inputs, labels)).backward()
    twins.twin_loss((inputs, labels)).backward()
    labels.fill_(1)
    torch.autograd.grad(twins.loss(twins.batch()), twins.body.weight)
    twins.step()
    twins.assert_equal()


@pytest.mark.parametrize("how", ["release", "delete"])
def test_without_its_optimizer_the_head_forms_a_gradient_again(how):
    twins = Twins(torch.device("cpu"))
    if how == "release":
        twins.optimizer.release()
    else:
        del twins.optimizer
        gc.collect()
    twins.loss(twins.batch()).backward()
    assert twins.head.centers.grad.any()


def test_a_new_group_goes_to_the_backbones_optimizer():
    optimizer, extra = Twins(torch.device("cpu")).optimizer, torch.nn.Parameter(torch.ones(1))
    optimizer.add_param_group({"params": [extra], "lr": 0.5})
    extra.grad = torch.ones(1)
    optimizer.step()
    assert extra.item() == 0.5 and len(optimizer.param_groups) == 3


def test_mistakes_are_named():
    head = MarginSoftmaxLoss(5, 3)
    with pytest.raises(TypeError, match="MarginSoftmaxLoss itself"):
        CenterSGD(head.parameters(), lr=0.1)
    with pytest.raises(TypeError, match="backbone's optimizer"):
        CenterSGD(head, lr=0.1, backbone=torch.nn.Linear(2, 3))
    with pytest.raises(ValueError, match="also has the centres"):
        CenterSGD(head, lr=0.1, backbone=torch.optim.SGD(head.parameters()))
    with pytest.raises(ValueError, match="lr must be at least 0"):
        CenterSGD(head, lr=-1)


def test_what_cannot_fit_is_refused_with_its_need_and_the_cures(monkeypatch):
    with pytest.raises(MemoryError, match=r"(?s)need 1,907,348\.6 GiB.*sharded=True"):
        MarginSoftmaxLoss(10**12, 512)
    monkeypatch.setattr("fulgurite.ops.margin_softmax.memory.capacity", lambda device: 100)
    head = MarginSoftmaxLoss(5, 3)
    CenterSGD(head, lr=0.1, momentum=0)
    with pytest.raises(MemoryError, match="to train with CenterSGD"):
        CenterSGD(head, lr=0.1)


@needs_gpu
@each_kind
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_full_sizes(kind, autocast):
    changes = {
        "weight_decay": 1e-6,
        "lr": 100 * kind[2]["lr"],
    }  # so that the negatives' gradient is most of the move
    twins = Twins(torch.device("cuda"), kind, 140_001, 512, scale=64.0, m2=0.5, changes=changes)
    for _ in range(2):
        twins.loss(batch := twins.batch(515), autocast).backward()
        twins.twin_loss(batch).backward()
        twins.step()
    twins.assert_equal(2e-2 if autocast else 2e-3)


@needs_gpu
@pytest.mark.parametrize(
    "head", [{}, {"sample_rate": 0.5}, {"sample_rate": 0.5, "sparse": False}, {"sub_centers": 2}]
)
def test_a_step_never_waits_for_the_gpu(head):
    twins = Twins(torch.device("cuda"), **head)
    batch = twins.batch()
    before = twins.head.centers.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            twins.loss(batch, torch.bfloat16).backward()
            twins.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(twins.head.centers, before)


@needs_gpu
def test_whole_steps_replay_as_a_cuda_graph():
    twins, graph, stream = Twins(torch.device("cuda")), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    batch = twins.batch()

    def step():
        twins.loss(batch, torch.bfloat16).backward()
        twins.optimizer.step()
        twins.optimizer.zero_grad()

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    for _ in range(2):
        graph.replay()
    for _ in range(3):
        twins.twin_loss(batch).backward()
        twins.step()
    twins.assert_equal(2e-2)


@pytest.mark.parametrize("width", [128, 130, 256])
def test_the_normalised_centres_are_copied_whole_at_any_width(device, width):
    twins = Twins(device, classes=140, width=width)
    twins.train(1, autocast=torch.bfloat16)
    twins.assert_equal(2e-2)
