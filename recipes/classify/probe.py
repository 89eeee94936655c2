"""Start the head from a linear probe, and fine-tune from there (LP-FT; Kumar et al., 2022).

A random head's gradients would scramble the pretrained features before it had learnt to read them.
"""

import copy
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning import Callback, Trainer
from torch import Tensor, nn
from tqdm import tqdm

from fulgurite import Augment, SVMLoss

from ..data.splits.digests import rank_in_class
from ..training.distributed.collectives import all_gather
from .heads import BinaryCrossEntropy, LinearHead

log = logging.getLogger(__name__)

MAX_IMAGES, MAX_CLASSES = 10_000, 2_000
_ITERATIONS = 100
_LOGISTIC_PENALTY, _HINGE_PENALTY = 100.0, 2000.0  # scikit-learn's 1 / C, for features of variance 1
_BIAS_SCALE = 30.0  # the constant feature: the larger, the less the penalty holds the bias back


class LinearProbe(Callback):
    """Before the first step, fits a ``TimmEmbedder``'s new layers and the head to its frozen trunk.

    The ranks share the images, and all take the first one's result.
    """

    def __init__(self, augment: Augment) -> None:
        self._augment = augment

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        labels = task.data.train_set.labels.numpy()
        step = task.data.batch_size * trainer.world_size * trainer.accumulate_grad_batches
        trained = int(trainer.estimated_stepping_batches) * step  # a short run is not kept waiting
        chosen = spread_sample(
            labels, min(MAX_IMAGES, max(trained, 2 * len(task.data.class_names))), task.data.seed
        )
        log.info("Fitting a linear probe on %s images, for the head to start from.", f"{len(chosen):,}")
        parts = [part for share in all_gather(self._features(trainer, task, chosen)) for part in share]
        fitted = nn.ModuleList([task.backbone.fc, task.backbone.features, task.head])
        if trainer.is_global_zero:
            features, seen = (torch.cat(column).to(task.device) for column in zip(*parts, strict=True))
            sizes = torch.from_numpy(np.bincount(labels)).to(task.device)
            weights = sizes[seen] / seen.bincount()[seen] * task.balancing[seen]  # as the whole set has them
            embeddings = _fit_embedding(task.backbone, features)
            _fit_head(task, embeddings, task.targets(seen), (weights / weights.mean()).float())
        if trainer.world_size > 1:
            fitted.load_state_dict(all_gather({key: x.cpu() for key, x in fitted.state_dict().items()})[0])

    @torch.no_grad()
    def _features(self, trainer: Trainer, task: Any, chosen: np.ndarray) -> list[tuple[Tensor, Tensor]]:
        """This rank's batches of features and labels, on the host."""
        augment, trunk, parts = copy.deepcopy(self._augment).eval(), task.backbone.trunk, []
        modes = [(module, module.training) for module in trunk.modules()]
        trunk.eval()
        batches = task.data.loader_of(chosen.tolist())
        for images, labels in tqdm(
            batches, "Probing", delay=1, leave=False, disable=not trainer.is_global_zero
        ):
            with trainer.precision_plugin.forward_context():
                parts.append((trunk(augment(images.to(task.device))).float().cpu(), labels.clone()))
        for module, was_training in modes:
            module.training = was_training
        return parts


def spread_sample(labels: np.ndarray, most: int, seed: int) -> np.ndarray:
    """The indices of up to ``most`` images, of which the labels take equal turns."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    return np.sort(shuffled[rank_in_class(labels[shuffled]).argsort(kind="stable")[:most]])


@torch.no_grad()
def _fit_embedding(backbone: Any, features: Tensor) -> Tensor:
    """Make ``fc`` and its BatchNorm only turn, centre and scale the features, and give the embeddings.

    Where the embedding is narrower than they are, it keeps their principal components.
    """
    mean = features.mean(0)
    centred, (size, width) = features - mean, backbone.fc.weight.shape
    weight = nn.init.orthogonal_(torch.empty(size, min(size, width), dtype=torch.float32)).to(features.device)
    if size < width:
        weight = weight @ torch.linalg.eigh((centred.T @ centred).double().cpu())[1][:, -size:].T.to(weight)
    weight /= (centred @ weight.T).square().mean().sqrt().clamp(min=1e-6).detach()
    backbone.fc.weight.copy_(weight)
    backbone.features.running_mean.copy_(weight @ mean)
    return centred @ weight.T


def _fit_head(task: Any, embeddings: Tensor, targets: Tensor, weights: Tensor) -> None:
    """By the head's hinge loss, or else by logistic regression, whose weights serve as class centres too."""
    head, loss = task.head, copy.copy(getattr(task.head, "loss", None))
    if isinstance(loss, SVMLoss):
        loss.reduction, loss.coefficient, penalty = "none", 1.0, _HINGE_PENALTY
    else:
        loss = BinaryCrossEntropy() if targets.ndim == 2 else nn.CrossEntropyLoss(reduction="none")
        penalty = _LOGISTIC_PENALTY
    is_linear = isinstance(head, LinearHead)
    inputs = F.pad(embeddings, (0, 1), value=_BIAS_SCALE * is_linear)
    fitted = fit_linear(inputs, len(task.data.class_names), lambda x: loss(x, targets) @ weights, penalty)
    with torch.no_grad():
        if is_linear:
            head.linear.weight.copy_(fitted[:, :-1])
            head.linear.bias.copy_(fitted[:, -1] * _BIAS_SCALE)
        else:  # a little of the random start stays, which keeps sub-centres apart
            head.centers.mul_(0.1).add_(F.normalize(fitted[:, :-1]).repeat_interleave(head.sub_centers, 0))


def fit_linear(inputs: Tensor, classes: int, loss: Callable[[Tensor], Tensor], penalty: float) -> Tensor:
    """The W ``[classes, D]`` that minimises ``loss(inputs @ W.T) + penalty · ‖W‖² / 2``, by L-BFGS."""
    # Searching along whitened directions, it needs a fraction of the iterations.
    gram = (inputs.T @ inputs).double().cpu()
    variances, directions = torch.linalg.eigh(gram / classes + penalty * torch.eye(len(gram)))
    whitening = (directions * variances.rsqrt()).to(inputs)
    whitened, shrinking = inputs @ whitening, (penalty / 2 / variances).to(inputs)
    weight = inputs.new_zeros(classes, inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight], max_iter=_ITERATIONS, history_size=10, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        value = loss(whitened @ weight.T) + (weight.square() * shrinking).sum()
        value.backward()
        return value.detach()

    optimizer.step(objective)
    return weight.detach() @ whitening.T
