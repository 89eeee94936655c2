import copy
import statistics

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from fulgurite import AdaFaceLoss, CenterSGD, ElasticFaceLoss, MagFaceLoss, MarginSoftmaxLoss
from fulgurite.ops.margin_softmax import chunk_loop

from ..ops.references import class_cosines, head_losses, in_float64
from ..processes import start_processes
from ..support import needs_gpu, relative_error

each_head = pytest.mark.parametrize("kind", [AdaFaceLoss, MagFaceLoss, ElasticFaceLoss])
each_precision = pytest.mark.parametrize("autocast", [None, torch.bfloat16])


def batch(device="cpu", classes=9):
    """Norms below, within and above MagFace's range, and a row that is ignored."""
    norms, labels = torch.tensor([4.0, 17, 500, 33, 150, 80, 21]), torch.randint(classes, (7,))
    labels[2] = -1
    embeddings = torch.nn.functional.normalize(torch.randn(7, 19)) * norms[:, None]
    return embeddings.to(device).requires_grad_(), labels.to(device)


class Published:
    """The papers' rules with their constants, in float64."""

    def __init__(self, head):
        self.head, self.mean, self.deviation = head, 20.0, 100.0

    def losses(self, embeddings, centers, labels, seed):
        head, norms, kept = self.head, embeddings.norm(dim=1), labels.cpu() >= 0
        m2 = m3 = penalty = torch.zeros_like(norms)
        if isinstance(head, AdaFaceLoss):
            if head.training:
                self.mean += 0.01 * (statistics.mean(norms[kept].tolist()) - self.mean)
                self.deviation += 0.01 * (statistics.stdev(norms[kept].tolist()) - self.deviation)
            quality = (0.333 * (norms.detach() - self.mean) / (self.deviation + 1e-3)).clamp(-1, 1)
            m2, m3 = -0.4 * quality, 0.4 * (1 + quality)
        elif isinstance(head, MagFaceLoss):
            norms = norms.clamp(10, 110)
            m2, penalty = 0.45 + 0.35 * (norms - 10) / 100, 35 * (norms / 110**2 + 1 / norms) * kept
            if head.easy_margin:
                cosines = class_cosines(embeddings, centers, head.sub_centers)
                m2 = m2 * (cosines[range(len(labels)), labels.cpu()] > 0)
        else:
            torch.manual_seed(seed)
            m2 = 0.5 + head.training * 0.05 * torch.randn(len(norms), device=labels.device).cpu().double()
        m2, m3 = head.strength * m2, head.strength * m3
        return head_losses(embeddings, centers, labels, m2, m3, head.scale, head.sub_centers) + penalty


def run(head, embeddings, labels, seed, autocast=None):
    torch.manual_seed(seed)
    with torch.autocast(labels.device.type, autocast, enabled=autocast is not None):
        return head(embeddings, labels)


def check(head, published, device, autocast=None):
    embeddings, labels = batch(device, head.num_classes)
    twins = in_float64(embeddings, head.centers)
    loss, expected = run(head, embeddings, labels, 1, autocast), published.losses(*twins, labels, 1)
    expected = {"none": expected, "sum": expected.sum(), "mean": expected.sum() / 6}[head.reduction]
    results = loss, *torch.autograd.grad(loss.sum(), (embeddings, head.centers))
    for result, wanted in zip(results, (expected, *torch.autograd.grad(expected.sum(), twins)), strict=True):
        assert relative_error(result, wanted) < (2e-2 if autocast else 1e-4)


@each_head
@each_precision
def test_matches_the_paper_in_training_and_eval(device, monkeypatch, kind, autocast):
    monkeypatch.setattr(chunk_loop, "_CHUNK_BYTES", 1)
    head = kind(131, 19).to(device)
    published = Published(head)
    for training in (True, False):
        check(head.train(training), published, device, autocast)


@each_head
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_takes_the_settings_of_its_base(device, kind, reduction):
    head = kind(9, 19, scale=100, reduction=reduction, sub_centers=3).to(device)
    head.strength = 0.4
    assert (head.scale, head.reduction, len(head.centers)) == (100, reduction, 27)
    check(head, Published(head), device)


@pytest.mark.parametrize(("settings", "margins"), [({}, [0.45, 0]), ({"easy_margin": False}, [0.45, 0.45])])
def test_magface_leaves_out_the_margin_beyond_a_right_angle(device, settings, margins):
    head = MagFaceLoss(2, 3, scale=4, regularization=0, reduction="none", **settings).to(device)
    head.centers.data.copy_(torch.eye(3)[[0, 2]])
    angles, labels = torch.tensor([1.5, 1.6]), torch.zeros(2, dtype=torch.int64, device=device)
    embeddings = 10 * torch.stack([angles.cos(), angles.sin(), angles * 0], 1).to(device)
    expected = torch.nn.functional.softplus(-4 * (angles + torch.tensor(margins)).cos())
    for call in ({}, {"m2": 0.45}):
        assert_close(head(embeddings, labels, **call).cpu(), expected)


@each_head
def test_samples_classes(kind):
    head = kind(40, 19, scale=8, sample_rate=0.25)
    head(*batch(classes=40)).backward()
    assert head.centers.grad.any(1).sum() == 10


@each_head
@each_precision
def test_center_sgd_equals_torchs(device, monkeypatch, kind, autocast):
    monkeypatch.setattr(chunk_loop, "_CHUNK_BYTES", 1)
    head, options = kind(131, 19, scale=8).to(device), {"lr": 0.01, "momentum": 0.8, "weight_decay": 0.05}
    torch.nn.init.normal_(head.centers, std=0.2)
    (centers, start), published = in_float64(head.centers, head.centers), Published(head)
    centers = centers.detach().clone().requires_grad_()
    optimizers = CenterSGD(head, **options), torch.optim.SGD([centers], **options)
    for step in range(2):
        embeddings, labels = batch(device, 131)
        (twin,) = in_float64(embeddings)
        run(head, embeddings, labels, step, autocast).backward()
        (published.losses(twin, centers, labels, step).sum() / 6).backward()
        assert head.centers.grad is None
        assert relative_error(embeddings.grad, twin.grad) < (2e-2 if autocast else 1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert relative_error(head.centers.cpu() - start, centers - start) < (2e-2 if autocast else 1e-4)


@each_head
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_in_an_ignored_row_and_a_zero_embedding_stay_harmless(device, kind):
    head, (embeddings, labels) = kind(9, 19).to(device), batch(device)
    embeddings.data[2], embeddings.data[0] = torch.nan, 0
    loss = head(embeddings, labels)
    assert all(x.isfinite().all() for x in (loss, *torch.autograd.grad(loss, (embeddings, head.centers))))


@pytest.mark.parametrize(
    "kind", [MarginSoftmaxLoss.arcface, AdaFaceLoss, MagFaceLoss, ElasticFaceLoss], ids=lambda x: x.__name__
)
@pytest.mark.parametrize("owned", [False, True])
def test_a_zero_embedding_in_float16_is_pulled_towards_its_centre(device, kind, owned):
    head, labels = kind(2, 2, scale=8, slope="unit").to(device), torch.tensor([0], device=device)
    head.centers.data.copy_(torch.eye(2))
    optimizer = CenterSGD(head, lr=0.1) if owned else torch.optim.SGD(head.parameters())
    embeddings = torch.zeros(1, 2, dtype=torch.float16, device=device, requires_grad=True)
    (loss := head(embeddings, labels)).backward()
    optimizer.step()
    penalty = 35 * (10 / 110**2 + 1 / 10) if kind is MagFaceLoss else 0
    size = 8 * (1 - (penalty - loss).exp().item())  # the scale times 1 - p(target)
    assert embeddings.grad[0].tolist() == pytest.approx([-size, size], rel=2e-3)
    assert torch.equal(head.centers.cpu(), torch.eye(2))


@pytest.mark.parametrize("settings", [{}, {"sub_centers": 2}])
def test_zero_centres_in_float16_get_a_finite_gradient(device, settings):
    head = MarginSoftmaxLoss(9, 19, **settings).to(device, torch.float16)
    torch.nn.init.zeros_(head.centers)
    head(*batch(device)).backward()
    assert 0 < head.centers.grad.abs().max() < 64


@pytest.mark.slow
@each_head
def test_training_compiles_as_one_graph(kind):
    torch.compiler.reset()
    head, inputs = kind(9, 19), batch()
    twin = copy.deepcopy(head)
    assert_close(
        run(torch.compile(head, fullgraph=True, backend="aot_eager"), *inputs, 1), run(twin, *inputs, 1)
    )
    assert_close(head.state_dict(), twin.state_dict())


@needs_gpu
@each_head
def test_training_never_waits_for_the_gpu(device, kind):
    head, inputs = kind(9, 19).to(device), batch(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        head(*inputs).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert head.centers.grad.isfinite().all()


def test_adaface_clips_the_quality_once_its_statistics_have_settled(device):
    head = AdaFaceLoss(9, 19).to(device).eval()
    published = Published(head)
    published.mean, published.deviation = head.norm_mean.fill_(30).item(), head.norm_deviation.fill_(5).item()
    check(head, published, device)


@pytest.mark.parametrize(
    ("norms", "labels", "expected"),
    [
        ([2, 4, 6], [0, 1, 2], (12, 51)),
        ([2, 4, 900, 6], [0, 1, -1, 2], (12, 51)),
        ([2, torch.inf, 4, torch.nan, 6], [0, 0, 1, 1, 2], (12, 51)),
        ([4], [0], (12, 100)),
        ([torch.inf], [0], (20, 100)),
        ([3, 5], [-1, -1], (20, 100)),
        ([], [], (20, 100)),
    ],
)
def test_adaface_tracks_only_finite_rows_that_count(norms, labels, expected):
    head = AdaFaceLoss(3, 2, momentum=0.5)
    head(
        torch.tensor(norms).half()[:, None] * torch.eye(2).half()[0], torch.tensor(labels, dtype=torch.int64)
    )
    assert (head.norm_mean.item(), head.norm_deviation.item()) == pytest.approx(expected)


def test_adaface_statistics_stay_float32_and_are_saved_and_reset():
    head, other = AdaFaceLoss(9, 19), AdaFaceLoss(9, 19)
    head(*batch())
    before = [x.clone() for x in head.buffers()]
    other.load_state_dict(head.bfloat16().state_dict())
    assert_close([list(head.buffers()), list(other.buffers())], [before, before], atol=0, rtol=0)
    other.reset_parameters()
    assert (other.norm_mean, other.norm_deviation) == (20, 100)


def test_elasticface_draws_only_the_margin_that_is_set():
    """With one negative at a right angle and the target on the axis, the loss gives the margin away."""
    head = ElasticFaceLoss(2, 2, m3=0.35, deviation=0.1, scale=1, reduction="none")
    head.centers.data = torch.eye(2)
    inputs = torch.eye(2)[:1].repeat(4000, 1), torch.zeros(4000, dtype=torch.int64)
    first, second = (head(*inputs).expm1().log() + 1 for _ in range(2))
    assert (first.mean().item(), first.std().item()) == pytest.approx((0.35, 0.1), abs=5e-3)
    assert not torch.equal(first, second)
    fixed = MarginSoftmaxLoss(2, 2, m3=0.35, scale=1, reduction="none")
    fixed.load_state_dict(head.state_dict())
    assert_close(head.eval()(*inputs), fixed(*inputs))


def _compare_sharded_with_whole(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for kind, options in (
        (AdaFaceLoss, {"momentum": 0.5}),
        (MagFaceLoss, {}),
        (ElasticFaceLoss, {"deviation": 0}),
    ):
        torch.manual_seed(0)
        whole, head = kind(9, 19, **options), kind(9, 19, sharded=True, **options)
        head.load_state_dict(whole.state_dict())
        optimizers = CenterSGD(head, lr=1e-4), torch.optim.SGD(whole.parameters(), 1e-4, 0.9)
        for cut in (4, 1, 0):
            torch.manual_seed(cut)  # the ranks have drawn different numbers of margins
            own, (embeddings, labels) = slice(cut, None) if rank else slice(cut), batch()
            part = embeddings.detach()[own].requires_grad_()
            loss, expected = head(part, labels[own]), whole(embeddings, labels)
            (loss + expected).backward()
            assert_close([loss, *head.buffers()], [expected, *whole.buffers()], atol=1e-4, rtol=1e-4)
            assert_close(part.grad / 2, embeddings.grad[own], atol=1e-4, rtol=1e-3)  # DDP would average
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_close(head.centers, whole.centers[list(head.local_classes)], atol=1e-5, rtol=1e-3)
    dist.destroy_process_group()


def test_sharded_heads_equal_one_process_for_uneven_and_empty_batches(tmp_path):
    start_processes(_compare_sharded_with_whole, (tmp_path / "store",), nprocs=2)


@each_head
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"labels": [0, 1]}, TypeError, "labels must be a tensor"),
        ({"labels": torch.zeros(2)}, TypeError, "labels must be integer"),
        ({"labels": torch.arange(3)}, ValueError, r"labels must have shape \[2\]"),
        ({"labels": torch.arange(2, device="meta")}, ValueError, "one device"),
        ({"labels": torch.tensor([0, 9])}, ValueError, "Do they start at 1"),
        ({"embeddings": torch.ones(19)}, ValueError, r"embeddings must have shape \[B, D\]"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(kind, change, error, words):
    head = kind(9, 19)
    before = copy.deepcopy(head.state_dict())
    with pytest.raises(error, match=words):
        head(**{"embeddings": torch.ones(2, 19), "labels": torch.arange(2)} | change)
    assert_close(head.state_dict(), before)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (AdaFaceLoss, {"momentum": 2}, "momentum must be at most 1"),
        (AdaFaceLoss, {"margin": -0.4}, "margin must be at least 0"),
        (MagFaceLoss, {"min_norm": 110}, "max_norm must be above 110"),
        (MagFaceLoss, {"max_margin": 0.4}, "max_margin must be at least 0.45"),
        (ElasticFaceLoss, {"deviation": -1}, "deviation must be at least 0"),
    ],
)
def test_bad_settings_are_named(kind, options, words):
    with pytest.raises(ValueError, match=words):
        kind(9, 19, **options)
