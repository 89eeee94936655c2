"""The SVM and smooth L1 losses, forward and backward, and CSCM: ``python scripts/bench_small_ops.py``."""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from harness import Benchmark, open_benchmark, parse_options, shared_options
from timing import DEVICE, Step
from torch import Tensor

from fulgurite.functional import cscm_weights, smooth_l1_loss, svm_loss

Loss = Callable[[Tensor, Tensor], Tensor]


def stock_svm(scores: Tensor, labels: Tensor) -> Tensor:
    is_target = labels[:, None] == torch.arange(scores.shape[1], device=scores.device)
    return F.relu(1 - scores.where(is_target, -scores)).square().sum() / len(scores)


def stock_smooth_l1(input: Tensor, target: Tensor) -> Tensor:
    return F.smooth_l1_loss(input, target)


def both_ways(loss: Loss, first: Tensor, second: Tensor) -> Step:
    return lambda: torch.autograd.grad(loss(first, second), first)


def compare_losses(benchmark: Benchmark, rows: int, columns: int) -> None:
    scores = torch.randn(rows, columns, device=DEVICE, requires_grad=True)
    labels, target = torch.randint(columns, (rows,), device=DEVICE), torch.randn_like(scores)
    cases: list[tuple[str, Loss, Loss, Tensor]] = [
        ("SVM", stock_svm, svm_loss, labels),
        ("Smooth L1", stock_smooth_l1, smooth_l1_loss, target),
    ]
    for work, stock, ours, second in cases:
        contenders = {
            "Plain torch": partial(both_ways, stock, scores, second),
            "torch.compile": partial(both_ways, torch.compile(stock, dynamic=False), scores, second),
            "Fulgurite": partial(both_ways, ours, scores, second),
        }
        benchmark.compare(f"{work}, {rows}×{columns}", contenders)


def compare_cscm(benchmark: Benchmark, height: int, width: int, boxes: int) -> None:
    """No library has this op, so the peers are our own plain path."""
    maps = F.interpolate(0.1 * torch.randn(1, 20, 22, 29, device=DEVICE), (height, width), mode="bilinear")
    labels = (torch.arange(20, device=DEVICE) % 7 == 0).float()[None]  # three classes are present
    corners = torch.rand(boxes, 2, 2, device=DEVICE).sort(1).values * maps.new_tensor([width - 1, height - 1])
    step = partial(cscm_weights, maps, labels, torch.rand_like(labels), F.pad(corners.flatten(1), (1, 0)))

    def on_path(backend: str, call: Step) -> Step:
        os.environ["FULGURITE_BACKEND"] = backend
        return call

    contenders = {
        "Plain torch": partial(on_path, "torch", step),
        "torch.compile": partial(on_path, "torch", torch.compile(step, dynamic=False)),
        "Fulgurite": partial(on_path, "", step),
    }
    benchmark.compare(f"CSCM, 20×{height}×{width}, {boxes:,} boxes", contenders)


def main() -> None:
    options = parse_options(shared_options(__doc__))
    with open_benchmark(options) as benchmark:
        for rows, columns in [(8, 10)] if options.toy else [(256, 1000), (4096, 32768)]:
            compare_losses(benchmark, rows, columns)
        compare_cscm(benchmark, *((24, 32, 10) if options.toy else (688, 917, 2000)))


if __name__ == "__main__":
    main()
