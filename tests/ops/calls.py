"""One typical call of each op and loss module, for the tests that all of them must pass."""

import os
from functools import partial
from unittest import mock

import torch

from fulgurite import (
    AdaFaceLoss,
    Augment,
    AugmentParams,
    CombinedMargin,
    CSCMLoss,
    MagFaceLoss,
    MarginSoftmaxLoss,
    SmoothL1Loss,
    SVMLoss,
    functional,
)

from .references import random_params, random_regions


def _labels(count, classes):
    return torch.randint(-1, classes, (count,))


def _augment(count):
    params = random_params(count, 3, (9, 12))
    draws = params.angle, params.translate, params.scale, params.flip, params.color, params.displacement

    def call(images, *draws):
        return functional.augment(images, AugmentParams(*draws), size=(9, 12), mean=(0.4, 0.5, 0.6), std=0.25)

    return call, [torch.rand(count, 3, 11, 7), *draws]


def _augment_photo(count):
    def call(images, *draws):
        return functional.augment(images, AugmentParams(*draws), size=(9, 12), padding="reflect")

    boxes = torch.rand(2, count, 4) * 3 + torch.tensor([0, 0, 4, 4])
    return call, [*_augment(count)[1], *boxes]


def _augment_operations(count, **settings):
    """The warp keeps to whole pixels, so that a policy's levels cannot differ between compilers."""
    images = torch.randint(256, (count, 3, 9, 12), dtype=torch.uint8)
    with mock.patch.dict(os.environ, FULGURITE_BACKEND="torch"):  # they are drawn on the CPU, beside any GPU
        params = Augment(**settings).sample(images)
    draws = {name: x.clone() for name, x in vars(params).items() if x is not None}

    def call(images, *values):
        return functional.augment(images, AugmentParams(**dict(zip(draws, values, strict=True))), std=0.5)

    return call, [images, *draws.values()]


def _combined_margin(count):
    return CombinedMargin(m1=1.1, m2=0.3, m3=0.1), [
        (torch.rand(count, 13) - 0.5).requires_grad_(),
        _labels(count, 13),
    ]


def _margin_softmax_loss(count):
    def call(*inputs):
        return functional.margin_softmax_loss(*inputs, scale=80, m2=0.5)

    return call, [
        torch.randn(count, 10).requires_grad_(),
        torch.randn(13, 10).requires_grad_(),
        _labels(count, 13),
    ]


def _with_batch(head, count):
    """A new head's centres are so short that their gradient reaches 200. Where such terms cancel, a logit's
    last bit moves the remainder by about the tests' absolute tolerance. So these are drawn as the op's are.
    """
    torch.nn.init.normal_(head.centers)
    return head, [torch.randn(count, 10).requires_grad_(), _labels(count, 13)]


def _margin_softmax_module(count):
    return _with_batch(MarginSoftmaxLoss.cosface(13, 10), count)


def _offsets(count):
    return [(0.4 * torch.rand(count)).requires_grad_() for _ in range(2)]


def _combined_margin_a_sample(count):
    def call(cosine, labels, m2, m3):
        return functional.combined_margin(cosine, labels, m1=1.1, m2=m2, m3=m3)

    return call, [*_combined_margin(count)[1], *_offsets(count)]


def _margin_softmax_a_sample(count):
    def call(embeddings, centers, labels, m2, m3):
        return functional.margin_softmax_loss(embeddings, centers, labels, scale=80, m2=m2, m3=m3)

    return call, [*_margin_softmax_loss(count)[1], *_offsets(count)]


def _sub_centers(count):
    head = MarginSoftmaxLoss.arcface(13, 10, scale=16, sub_centers=3, reduction="none")
    return _with_batch(head, count)


def _adaface(count):
    """In eval mode, since in training a second call rightly differs."""
    return _with_batch(AdaFaceLoss(13, 10).eval(), count)


def _magface(count):
    return _with_batch(MagFaceLoss(13, 10, min_norm=1, max_norm=6), count)


def _svm(count):
    return SVMLoss(margin=1.5), [torch.randn(count, 13).requires_grad_(), _labels(count, 13)]


def _svm_rows(count):
    return SVMLoss(squared=False, negative_label="background", reduction="none"), _svm(count)[1]


def _smooth_l1(count):
    pair = [torch.randn(count, 3, 4).requires_grad_() for _ in range(2)]
    return SmoothL1Loss(beta=0.5), [*pair, torch.rand(count, 3, 1)]


def _smooth_l1_elements(count):
    return SmoothL1Loss(reduction="none"), [torch.randn(count, 4).requires_grad_(), torch.randn(count, 4)]


def _cscm_weights(count, continuous=False):
    def call(maps, labels, predictions, rois, sizes):
        options = {"image_sizes": sizes, "continuous": continuous}
        return functional.cscm_weights(maps, labels, predictions, rois, **options)[0]

    sizes = torch.tensor([33, 17]).repeat(count, 1)
    return call, [*random_regions(count, 2, (35, 19), 7 * count), sizes]


def _cscm_loss(count):
    scores, weights = torch.rand(2, 7 * count, 3)
    labels = torch.rand(count, 3).round()
    index = torch.arange(count).repeat(7)
    return CSCMLoss(), [
        (scores / 7).requires_grad_(),
        2 * weights - 1,
        labels,
        torch.zeros_like(labels),
        index,
    ]


CALLS = {
    "augment": _augment,
    "augment-photo": _augment_photo,
    "augment-colors": partial(_augment_operations, shear=9, contrast=0.4, hue=0.2, blur=1, low_resolution=1),
    "augment-policy": partial(_augment_operations, policy="trivial", crop_pad=1, erase=1, mixup=1, cutmix=1),
    "CombinedMargin": _combined_margin,
    "margin_softmax_loss": _margin_softmax_loss,
    "MarginSoftmaxLoss": _margin_softmax_module,
    "combined_margin-a-sample": _combined_margin_a_sample,
    "margin_softmax_loss-a-sample": _margin_softmax_a_sample,
    "MarginSoftmaxLoss-sub-centers": _sub_centers,
    "AdaFaceLoss": _adaface,
    "MagFaceLoss": _magface,
    "SVMLoss": _svm,
    "SVMLoss-none": _svm_rows,
    "SmoothL1Loss": _smooth_l1,
    "SmoothL1Loss-none": _smooth_l1_elements,
    "cscm_weights": _cscm_weights,
    "cscm_weights-continuous": lambda count: _cscm_weights(count, continuous=True),
    "CSCMLoss": _cscm_loss,
}


def make_call(name, device, count=5):
    """A callable and its inputs for a batch of ``count``; those that get a gradient require one."""
    call, inputs = CALLS[name](count)
    if isinstance(call, torch.nn.Module):
        call.to(device)
    return call, [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]


def both_ways(call, inputs):
    """The output, then the gradients of a weighted sum of it."""
    output = call(*inputs)
    learners = [x for x in inputs if x.requires_grad]
    learners += list(call.parameters()) if isinstance(call, torch.nn.Module) else []
    if not learners:
        return [output]
    upstream = torch.linspace(0.5, 2, output.numel(), device=output.device).view(output.shape)
    return [output.detach(), *torch.autograd.grad(output, learners, upstream.to(output.dtype))]
