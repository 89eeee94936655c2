"""The SVM and smooth L1 losses, forward and backward, and CSCM: ``python scripts/bench_small_ops.py``."""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timing import Step, compare, print_header
from torch import Tensor

from fulgurite.functional import cscm_weights, smooth_l1_loss, svm_loss

Loss = Callable[[Tensor, Tensor], Tensor]


def stock_svm(scores: Tensor, labels: Tensor) -> Tensor:
    is_target = labels[:, None] == torch.arange(scores.shape[1], device="cuda")
    return F.relu(1 - scores.where(is_target, -scores)).square().sum() / len(scores)


def stock_smooth_l1(input: Tensor, target: Tensor) -> Tensor:
    return F.smooth_l1_loss(input, target)


def both_ways(loss: Loss, first: Tensor, second: Tensor) -> Step:
    return lambda: torch.autograd.grad(loss(first, second), first)


def compare_losses(work: str, stock: Loss, ours: Loss, first: Tensor, second: Tensor) -> None:
    losses = {
        "plain torch": stock,
        "plain torch, compiled": torch.compile(stock, dynamic=False),
        "Fulgurite": ours,
    }
    compare(work, {name: partial(both_ways, loss, first, second) for name, loss in losses.items()}, calls=20)


def compare_cscm() -> None:
    """No library has this op, so the peers are our own plain path."""
    maps = F.interpolate(0.1 * torch.randn(1, 20, 22, 29, device="cuda"), (688, 917), mode="bilinear")
    labels = (torch.arange(20, device="cuda") % 7 == 0).float()[None]
    corners = torch.rand(2000, 2, 2, device="cuda").sort(1).values * torch.tensor([916, 687], device="cuda")
    step = partial(cscm_weights, maps, labels, torch.rand_like(labels), F.pad(corners.flatten(1), (1, 0)))

    def on_path(backend: str, call: Step) -> Step:
        os.environ["FULGURITE_BACKEND"] = backend
        return call

    contenders = {
        "plain torch": partial(on_path, "torch", step),
        "plain torch, compiled": partial(on_path, "torch", torch.compile(step, dynamic=False)),
        "Fulgurite": partial(on_path, "", step),
    }
    compare("CSCM, 20×688×917, 2,000 boxes", contenders, calls=20)


def main() -> None:
    print_header()
    for rows, columns in ((256, 1000), (4096, 32768)):
        scores = torch.randn(rows, columns, device="cuda", requires_grad=True)
        labels, target = torch.randint(columns, (rows,), device="cuda"), torch.randn_like(scores)
        compare_losses(f"SVM, {rows}×{columns}", stock_svm, svm_loss, scores, labels)
        compare_losses(f"smooth L1, {rows}×{columns}", stock_smooth_l1, smooth_l1_loss, scores, target)
    del scores, target
    compare_cscm()


if __name__ == "__main__":
    main()
