"""What one kernel cannot finish: margins a sample, sub-centres and sampled classes."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fulgurite import MarginSoftmaxLoss
from fulgurite.functional import combined_margin, margin_softmax_loss
from fulgurite.ops.margin_softmax import chunk_loop

from ..support import needs_gpu, relative_error
from . import references
from .calls import both_ways
from .test_margin_softmax import each_precision, problem


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunk_loop, "_CHUNK_BYTES", 1)


def without_near_ties(embeddings, centers, group):
    """Redraw each class whose two nearest centres 16-bit operands could confuse."""
    units, classes = torch.nn.functional.normalize(embeddings.cpu()), centers.cpu().unflatten(0, (-1, group))
    while group > 1:
        best = (torch.nn.functional.normalize(classes, dim=2) @ units.T).topk(2, dim=1).values
        if not (tied := (best[:, 0] - best[:, 1] < 2e-3).any(1)).any():
            break
        classes[tied] = 0.01 * torch.randn_like(classes[tied])
    return classes.flatten(0, 1).to(centers.device)


def check(shape, device, autocast=None, per_sample=("m2", "m3"), sub_centers=1, **options):
    samples, classes, width = shape
    embeddings, centers, labels = problem(samples, classes * sub_centers, width, device)
    labels //= sub_centers
    labels[:2] = classes - 1
    centers = without_near_ties(embeddings, centers, sub_centers)
    offsets = {name: (torch.rand(samples) - 0.3).to(device) for name in per_sample}
    inputs = [x.requires_grad_() for x in (embeddings, centers, *offsets.values())]
    options, numbers = options | {"sub_centers": sub_centers}, {"m2": 0.25, "m3": 0.125}
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        losses = margin_softmax_loss(*inputs[:2], labels, reduction="none", **numbers | offsets, **options)

    twins, upstream = references.in_float64(*inputs), torch.rand(samples) + 0.5
    rows = {name: [x] * samples for name, x in numbers.items()} | dict(zip(offsets, twins[2:], strict=True))
    expected = references.head_losses(*twins[:2], labels, **rows, **options)
    assert losses.dtype == torch.float32
    for result, wanted in zip(
        (losses, *torch.autograd.grad(losses, inputs, upstream.to(device))),
        (expected, *torch.autograd.grad(expected, twins, upstream.double())),
        strict=True,
    ):
        assert relative_error(result, wanted) < (2e-2 if autocast else 1e-4)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.tuples(st.integers(1, 9), st.sampled_from([2, 17, 43, 128]), st.sampled_from([5, 33, 64, 70])),
    per_sample=st.sampled_from([("m2", "m3"), ("m2",), ("m3",), ()]),
    sub_centers=st.integers(1, 3),
    options=st.sampled_from([{}, {"scale": 128}, {"scale": 3, "m1": 1.2}, {"slope": "unit"}]),
    autocast=st.sampled_from([None, torch.bfloat16]),
)
def test_matches_the_reference(device, shape, per_sample, sub_centers, options, autocast):
    torch.manual_seed(sum(shape))
    check(shape, device, autocast, per_sample, sub_centers, **options)


@pytest.mark.slow
@each_precision
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 128}, {"sub_centers": 3, "per_sample": ()}, {"sub_centers": 3, "scale": 128}],
    ids=str,
)
def test_several_chunks(device, small_chunks, autocast, options):
    check((7, 131, 19), device, autocast, **options)


@needs_gpu
@each_precision
@pytest.mark.parametrize("sub_centers", [1, 3])
def test_several_tiles_of_samples_and_blocks_of_classes(autocast, sub_centers):
    check((131, 1100, 40), torch.device("cuda"), autocast, sub_centers=sub_centers)


@pytest.mark.slow
def test_a_head_compiles_with_dynamic_numbers(device):
    torch.compiler.reset()
    head = MarginSoftmaxLoss.arcface(9, 5, sub_centers=2).to(device)
    embeddings, _, labels = problem(4, 9, 5, device)
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = [embeddings.requires_grad_(), labels]
    assert_close(both_ways(compiled, inputs), both_ways(head, inputs), atol=2e-4, rtol=2e-4)


def test_equal_sub_centers_count_once(device):
    embeddings, centers, labels = problem(5, 21, 19, device)
    tripled = centers.repeat_interleave(3, 0).requires_grad_()
    loss = margin_softmax_loss(embeddings, tripled, labels, m2=0.5, sub_centers=3)
    expected = references.margin_softmax(embeddings, centers, labels, torch.full((5,), 1 / 4), m2=0.5)
    assert relative_error(loss, expected[0].sum() / 4) < 1e-4
    assert relative_error(torch.autograd.grad(loss, tripled)[0].view(21, 3, 19).sum(1), expected[2]) < 1e-4


def test_logits_and_predict_take_the_nearest_sub_center(device, monkeypatch):
    monkeypatch.setattr("fulgurite.losses.centers._CHUNK_NUMEL", 200)
    head, embeddings = MarginSoftmaxLoss.arcface(23, 11, sub_centers=3).to(device), torch.randn(5, 11)
    expected = 64 * references.class_cosines(*references.in_float64(embeddings, head.centers), 3)
    assert relative_error(head.logits(embeddings.to(device)), expected) < 1e-5
    scores, classes = head.predict(embeddings.to(device), 4)
    assert relative_error(scores, expected.topk(4).values) < 1e-5
    assert torch.equal(classes.cpu(), expected.topk(4).indices)


@pytest.mark.parametrize("slope", ["clamped", "unit"])
def test_combined_margin_a_sample(device, slope):
    """The last two rows' angles are clamped at either end, where m2 gets no gradient."""
    cosine, labels = torch.rand(5, 7) * 1.6 - 0.8, torch.tensor([6, -1, 0, 3, 3])
    m2, m3, upstream = torch.tensor([0.3, 0.2, -0.1, 4, -4]), torch.rand(5), torch.rand(5, 7)
    inputs = [x.to(device).requires_grad_() for x in (cosine, m2, m3)]
    output = combined_margin(inputs[0], labels.to(device), m1=1.1, m2=inputs[1], m3=inputs[2], slope=slope)
    cosine, m2, m3 = twins = references.in_float64(*inputs)
    expected = cosine.clone()
    for row in (0, 2, 3, 4):
        target = row, labels[row]
        expected[target] = references.margined(cosine[target], 1.1, m2[row], m3[row], slope)
    assert_close(
        [x.double().cpu() for x in (output, *torch.autograd.grad(output, inputs, upstream.to(device)))],
        [expected, *torch.autograd.grad(expected, twins, upstream.double())],
        atol=1e-5,
        rtol=1e-4,
    )


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(("kind", "group"), [(torch.optim.SGD, 1), (torch.optim.AdamW, 2)])
def test_sampling_under_torchs_optimizers(device, small_chunks, autocast, kind, group):
    """The gradient is dense: the reference's over the sampled classes, and zero elsewhere."""
    head = MarginSoftmaxLoss(301, 19, scale=8, m2=0.25, sub_centers=group, sample_rate=0.5).to(device)
    embeddings, _, labels = problem(7, 301, 19, device)
    head.centers.data = without_near_ties(embeddings, 0.2 * torch.randn(301 * group, 19), group).to(device)
    start = head.centers.detach().double().cpu()
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        loss = head(embeddings.requires_grad_(), labels)
    loss.backward()
    classes = head.centers.grad.view(301, -1).any(1).nonzero().flatten().tolist()
    assert len(classes) == 150 and set(labels[labels >= 0].tolist()) <= set(classes)

    twins = references.in_float64(embeddings, head.centers)
    expected = references.head_losses(*twins, labels, [0.25] * 7, [0] * 7, 8, group, classes).sum() / 6
    expected.backward()
    options = {"lr": 0.1, "weight_decay": 0.01} | ({"eps": 1.0} if kind is torch.optim.AdamW else {})
    kind(head.parameters(), **options).step()
    kind(twins[1:], **options).step()
    for result, wanted in [
        (loss, expected),
        (embeddings.grad, twins[0].grad),
        (head.centers.grad, twins[1].grad),
        (head.centers.cpu() - start, twins[1] - start),
    ]:
        assert relative_error(result, wanted) < (2e-2 if autocast else 1e-4)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"m2": torch.zeros(3)}, ValueError, r"m2 must have shape \[2\]"),
        ({"m3": torch.zeros(2, 1)}, ValueError, r"m3 must have shape \[2\]"),
        ({"m2": torch.zeros(2, dtype=torch.int64)}, TypeError, "m2 must be floating point"),
        ({"m2": torch.zeros(2, device="meta")}, ValueError, "one device"),
        ({"m1": torch.ones(2)}, TypeError, "m1 must be a plain number"),
        ({"sub_centers": 4}, ValueError, "no multiple of sub_centers=4"),
        ({"sub_centers": 6}, ValueError, "labels go up to 1, but there are 1 classes"),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=words):
        margin_softmax_loss(torch.ones(2, 4), torch.ones(6, 4), torch.tensor([0, 1]), **change)
