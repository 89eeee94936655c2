import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fulgurite import Augment, CombinedMargin, MarginSoftmaxLoss

from ..support import golden_cases, on


@golden_cases("margin")
def test_the_margin_module_matches_the_original_kernel(case, device):
    case = on(device, case)
    module = CombinedMargin(m1=case["m1"], m2=case["m2"], m3=case["m3"])
    assert_close(module(case["cosine"], case["labels"]), case["output"])


@pytest.mark.parametrize(
    ("make", "margins"),
    [
        (MarginSoftmaxLoss, {}),
        (MarginSoftmaxLoss.arcface, {"m2": 0.5}),
        (MarginSoftmaxLoss.cosface, {"m3": 0.4}),
        (MarginSoftmaxLoss.sphereface, {"m1": 1.35}),
    ],
)
def test_published_margins(make, margins):
    head, embeddings, labels = make(11, 6, scale=30), torch.randn(5, 6), torch.randint(11, (5,))
    expected = F.cross_entropy(30 * CombinedMargin(**margins)(head.logits(embeddings) / 30, labels), labels)
    assert_close(head(embeddings, labels), expected)
    assert list(head.state_dict()) == ["centers"]


@pytest.mark.parametrize("k", [1, 3, 23])
def test_predict_is_topk_of_the_logits_in_chunks(monkeypatch, k):
    monkeypatch.setattr("fulgurite.losses.centers._CHUNK_NUMEL", 42)
    head, embeddings = MarginSoftmaxLoss.arcface(23, 6), torch.randn(5, 6)
    assert_close(tuple(head.predict(embeddings, k)), tuple(head.logits(embeddings).topk(k)))


def test_senseless_settings_are_named():
    with pytest.raises(ValueError, match="num_classes must be a positive integer"):
        MarginSoftmaxLoss(0, 8)
    with pytest.raises(TypeError, match=r"scale must be a plain number.*not learned"):
        MarginSoftmaxLoss(3, 8, scale=nn.Parameter(torch.tensor(16.0)))
    with pytest.raises(ValueError, match="k must be at most 3"):
        MarginSoftmaxLoss(3, 8).predict(torch.zeros(1, 8), 4)


def train(device, autocast):
    torch.manual_seed(0)
    faces = (
        torch.randint(256, (6, 1, 4, 5), dtype=torch.uint8).repeat_interleave(3, 2).repeat_interleave(3, 3)
    )
    faces, labels = faces.to(device), torch.arange(6, device=device)
    augment = Augment(degrees=8, max_shift=1, color_gain=0.1, elastic_amplitude=1, mean=0.5, seed=0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(180, 16)).to(device)
    head = MarginSoftmaxLoss(6, 16, scale=16, m2=0.3, m3=0.1).to(device)
    optimizer = torch.optim.SGD([*network.parameters(), *head.parameters()], lr=1e-3, momentum=0.9)
    curve = []
    for _ in range(12):
        embeddings = network(augment(faces))
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = head(embeddings, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


@pytest.mark.slow
def test_fused_and_plain_paths_train_alike(monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setenv("FULGURITE_BACKEND", "torch")
    plain = train(device, False)
    monkeypatch.setenv("FULGURITE_BACKEND", "triton")
    assert plain[-1] < plain[0] / 2
    assert train(device, False) == pytest.approx(plain, rel=1e-3)
    assert train(device, True) == pytest.approx(plain, rel=2e-2, abs=2e-2)
