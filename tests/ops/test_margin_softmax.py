import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fulgurite.functional import combined_margin, margin_softmax_loss
from fulgurite.ops.margin_softmax import chunk_loop

from ..support import FLOATS, TOLERANCE, golden_cases, needs_gpu, on, relative_error
from . import references

MARGINS = [{}, {"m2": 0.5}, {"m3": 0.4}, {"m1": 1.35}, {"m1": 0.9, "m2": 0.4, "m3": 0.15, "slope": "unit"}]
each_precision = pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])


def problem(samples, classes, width, device):
    labels = torch.randint(classes, (samples,))
    labels[2::5] = -1
    return (
        torch.randn(samples, width).to(device),
        torch.randn(classes, width).to(device) * 0.01,
        labels.to(device),
    )


def check(embeddings, centers, labels, autocast=None, tolerance=None, **options):
    inputs = embeddings.requires_grad_(), centers.requires_grad_()
    upstream = torch.rand(len(labels)).to(labels.device) + 0.5
    with torch.autocast(labels.device.type, autocast, enabled=autocast is not None):
        losses = margin_softmax_loss(*inputs, labels, reduction="none", **options)
    assert losses.dtype == torch.promote_types(centers.dtype, torch.float32)
    results = losses, *torch.autograd.grad(losses, inputs, upstream)
    expected = references.margin_softmax(*inputs, labels, upstream, **options)
    for result, wanted in zip(results, expected, strict=True):
        assert relative_error(result, wanted) < (tolerance or (2e-2 if autocast else 1e-4))


@golden_cases("margin")
def test_is_cross_entropy_of_the_original_kernels_output(case, device):
    """Unit centres along the axes make an embedding's first coordinates its cosines."""
    case = on(device, case)
    kept = case["labels"] >= 0
    rows, labels, output = case["cosine"][kept], case["labels"][kept].long(), case["output"][kept]
    margins = {name: case[name] for name in ("m1", "m2", "m3")}
    for cosine, label, wanted in list(zip(rows.clamp(-1, 1), labels, output, strict=True))[:6]:
        centers = torch.stack([cosine, (1 - cosine.square()).sqrt()], 1)
        loss = margin_softmax_loss(torch.eye(2, device=device)[:1], centers, label[None], scale=8, **margins)
        assert_close(loss, F.cross_entropy(8 * wanted, label), atol=1e-4, rtol=1e-4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(
        st.integers(1, 12), st.sampled_from([2, 17, 128, 259]), st.sampled_from([3, 33, 64, 130])
    ),
    scale=st.sampled_from([1, 30, 64, 128]),
    margins=st.sampled_from(MARGINS),
    autocast=st.sampled_from([None, torch.bfloat16]),
)
def test_matches_the_reference(device, shape, scale, margins, autocast):
    torch.manual_seed(sum(shape))
    check(*problem(*shape, device), autocast, scale=scale, **margins)


@pytest.mark.slow
@each_precision
@pytest.mark.parametrize("scale", [64, 128])
def test_many_chunks_and_sample_tiles(device, monkeypatch, autocast, scale):
    monkeypatch.setattr(chunk_loop, "_CHUNK_BYTES", 1)
    embeddings, centers, labels = problem(131 if device.type == "cuda" else 9, 300, 20, device)
    labels[:5] = torch.tensor([127, 128, 299, 128, 0])
    check(embeddings, centers, labels, autocast, scale=scale, m2=0.5)


def test_more_labels_than_a_program_scans(device, monkeypatch):
    monkeypatch.setattr("fulgurite.kernels.margin_softmax.target.MAX_SCANNED_LABELS", 4)
    monkeypatch.setattr("fulgurite.ops.margin_softmax.loss.MAX_SCANNED_LABELS", 4)
    embeddings, centers, labels = problem(9, 3, 7, device)
    expected = references.margin_softmax(embeddings, centers, labels, torch.full((9,), 1 / 7))
    loss = margin_softmax_loss(embeddings, centers.requires_grad_(), labels)
    assert relative_error(loss, expected[0].sum() / 7) < 1e-4
    assert relative_error(torch.autograd.grad(loss, centers)[0], expected[2]) < 1e-4


@each_precision
@pytest.mark.parametrize("largest_early", [0, 10**6])
def test_the_mean_with_and_without_an_early_gradient(device, monkeypatch, autocast, largest_early):
    monkeypatch.setattr("fulgurite.ops.margin_softmax.loss._MAX_EARLY_NUMEL", largest_early)
    *inputs, labels = problem(5, 21, 19, device)
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        loss = margin_softmax_loss(*[x.requires_grad_() for x in inputs], labels, m2=0.5)
    expected = references.margin_softmax(*inputs, labels, torch.full((5,), 1 / 4), m2=0.5)[1:]
    for factor in (-3, 1):
        for result, wanted in zip(
            torch.autograd.grad(factor * loss, inputs, retain_graph=True), expected, strict=True
        ):
            assert relative_error(result, factor * wanted) < (2e-2 if autocast else 1e-4)


def test_more_samples_than_a_tile(device):
    check(*problem(67, 5, 7, device), m3=0.4)


@pytest.mark.slow
@each_precision
@pytest.mark.parametrize("scale", [30, 64, 65, 128, 400])
@pytest.mark.parametrize("side", [1, -1])
def test_the_range_of_exp(device, autocast, scale, side):
    """All cosines lie near 1, or all near -1."""
    embeddings, centers, labels = problem(4, 40, 96, device)
    axis = torch.randn(96).to(device)
    check(side * axis + 0.2 * embeddings, axis + 20 * centers, labels, autocast, scale=scale, m3=0.02)


@each_precision
def test_well_learned_samples_keep_their_tiny_gradients(device, autocast):
    noise, centers, labels = problem(6, 50, 128, device)
    embeddings = centers[labels] + 0.001 * noise
    assert margin_softmax_loss(embeddings, centers, labels, m2=0.3) < 1e-12
    check(embeddings, centers, labels, autocast, m2=0.3)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_dtypes(device, dtype):
    embeddings, centers, labels = problem(5, 21, 19, device)
    check(embeddings.to(dtype), centers.to(dtype), labels, tolerance=TOLERANCE.get(dtype, 1e-12), m2=0.5)


def test_one_class_costs_nothing(device):
    check(*problem(3, 1, 4, device), m2=0.5)


@each_precision
@pytest.mark.parametrize("frozen", [0, 1])
def test_either_input_may_be_frozen(device, autocast, frozen):
    *inputs, labels = problem(5, 21, 19, device)
    expected = references.margin_softmax(*inputs, labels, torch.ones(5))
    learner = inputs[1 - frozen].requires_grad_()
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        margin_softmax_loss(*inputs, labels, reduction="sum").backward()
    assert relative_error(learner.grad, expected[2 - frozen]) < (2e-2 if autocast else 1e-4)


def test_reductions_leave_ignored_rows_out(device):
    embeddings, centers, labels = problem(9, 21, 19, device)
    logits = 64 * combined_margin(F.normalize(embeddings) @ F.normalize(centers).T, labels, m2=0.5)
    for reduction in ("mean", "sum", "none"):
        expected = F.cross_entropy(logits, labels, ignore_index=-1, reduction=reduction)
        assert_close(margin_softmax_loss(embeddings, centers, labels, m2=0.5, reduction=reduction), expected)
    assert margin_softmax_loss(embeddings, centers, torch.full_like(labels, -1)) == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scale", [64, 128])
def test_a_nan_shows_unless_its_row_is_ignored(device, scale):
    embeddings, centers, labels = problem(4, 9, 5, device)
    embeddings[2] = torch.nan
    loss = margin_softmax_loss(embeddings, centers.requires_grad_(), labels, scale=scale)
    assert loss.isfinite() and torch.autograd.grad(loss, centers)[0].isfinite().all()
    assert margin_softmax_loss(embeddings, centers, labels.abs(), scale=scale).isnan()


def test_a_zero_embedding_gives_the_loss_of_a_guess(device):
    embeddings, centers, labels = problem(2, 9, 5, device)
    assert margin_softmax_loss(embeddings * 0, centers, labels).item() == pytest.approx(2.19722, abs=1e-4)


@needs_gpu
@each_precision
@pytest.mark.parametrize("shape", [(512, 20_011, 512), (5000, 7, 130), (33, 140_000, 96), (3, 50, 5000)])
def test_full_sizes(autocast, shape):
    check(*problem(*shape, "cuda"), autocast, m2=0.5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"centers": torch.zeros(4, 5)}, r"embeddings have 4 dimensions, but centers of shape \[4, 5\]"),
        ({"centers": torch.zeros(0, 4)}, "at least one class"),
        ({"centers": torch.zeros(5, 4, device="meta")}, "one device"),
        ({"labels": torch.tensor([0, 9])}, "labels go up to 9"),
        ({"scale": 0}, "scale must be above 0"),
        ({"reduction": "avg"}, "reduction must be one of"),
    ],
)
def test_bad_input_is_named(change, words):
    good = {"embeddings": torch.ones(2, 4), "centers": torch.ones(5, 4), "labels": torch.tensor([0, 1])}
    with pytest.raises(ValueError, match=words):
        margin_softmax_loss(**good | change)
