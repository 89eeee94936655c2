"""An ArcFace head's forward, backward and SGD step: ``python scripts/bench_head.py [classes ...]``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import open_benchmark, parse_options, shared_options
from timing import DEVICE, Step
from torch import Tensor, nn

from fulgurite import CenterSGD, MarginSoftmaxLoss
from fulgurite.functional import margin_softmax_loss

BATCH = WIDTH = 512
MAX_DENSE = 3_000_000  # classes; the peers would soon outgrow 80 GB
TOY_MAX_DENSE = 500
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def stock_loss(embeddings: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    cosine = (F.normalize(embeddings) @ F.normalize(centers).T).float()
    angle = cosine.gather(1, labels[:, None]).clamp(-1 + 1e-4, 1 - 1e-4).acos()
    is_target = labels[:, None] == torch.arange(len(centers), device=labels.device)
    return F.cross_entropy(64 * torch.cos(angle + 0.5).where(is_target, cosine), labels)


def random_centers(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=DEVICE).normal_(std=0.01))


def fused_sgd(centers: Tensor) -> torch.optim.SGD:
    return torch.optim.SGD([centers], lr=0.1, momentum=0.9, weight_decay=5e-4, fused=True)


def training_step(
    head: Callable[[Tensor, Tensor], Tensor], optimizer: torch.optim.Optimizer, classes: int
) -> Step:
    embeddings = torch.randn(BATCH, WIDTH, device=DEVICE, requires_grad=True)
    labels = torch.randint(classes, (BATCH,), device=DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            value = head(embeddings, labels)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def function_step(loss: Loss, classes: int) -> Step:
    centers = random_centers(classes, WIDTH)
    return training_step(
        lambda embeddings, labels: loss(embeddings, centers, labels), fused_sgd(centers), classes
    )


def metric_learning_step(classes: int) -> Step:
    from pytorch_metric_learning.losses import ArcFaceLoss

    # It would draw its centres on the host, which takes seconds.
    head = ArcFaceLoss(classes, WIDTH, margin=math.degrees(0.5), scale=64, weight_init_func=lambda _: None)
    head.W = random_centers(WIDTH, classes)
    return training_step(head, fused_sgd(head.W), classes)


def center_sgd_step(classes: int, sample_rate: float = 1.0, **settings: Any) -> Step:
    with DEVICE:
        head = MarginSoftmaxLoss.arcface(classes, WIDTH, sample_rate=sample_rate)
    return training_step(head, CenterSGD(head, lr=0.1, momentum=0.9, weight_decay=5e-4, **settings), classes)


def contenders(classes: int, *, dense: bool) -> dict[str, Callable[[], Step]]:
    step = partial(center_sgd_step, classes)
    ours: dict[str, Callable[[], Step]] = {
        "Fulgurite, CenterSGD": step,
        "Fulgurite, CenterSGD, bfloat16 momentum": partial(step, momentum_dtype=torch.bfloat16),
    }
    if not dense:
        return {"Fulgurite, sample_rate=0.1": partial(step, 0.1), **ours}
    return {
        "Plain torch": partial(function_step, stock_loss, classes),
        "pytorch-metric-learning": partial(metric_learning_step, classes),
        "torch.compile": lambda: function_step(torch.compile(stock_loss, dynamic=False), classes),
        "Fulgurite, torch's SGD": partial(function_step, partial(margin_softmax_loss, m2=0.5), classes),
        **ours,
    }


def main() -> None:
    parser = shared_options(__doc__)
    parser.add_argument("classes", type=int, nargs="*", default=[93_431, 360_232, 1_000_064, 10_000_000])
    options = parse_options(parser, classes=[100, 2 * TOY_MAX_DENSE])
    with open_benchmark(options, ["pytorch-metric-learning"]) as benchmark:
        for classes in options.classes:
            dense = classes <= (TOY_MAX_DENSE if options.toy else MAX_DENSE)
            benchmark.compare(f"{classes:,} classes", contenders(classes, dense=dense))


if __name__ == "__main__":
    main()
