"""Compile, without a GPU, every kernel that the ops launch: ``python -m tests.kernels.compile_all 90``.

The ops run on CPU tensors against a driver that only names a target, so each kernel is specialised
on real arguments. Prints one JSON object: the most shared memory that each kernel needs.
"""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fulgurite import Augment, CenterSGD, MarginSoftmaxLoss, functional
from fulgurite.kernels.augment import warp_launch
from fulgurite.kernels.resnet.batch_norm_tiles import merge_splits
from fulgurite.models.iresnet import IResNet, ResidualBlock
from fulgurite.ops.augment.elastic import blur
from fulgurite.ops.resnet.batch_norm import join_and_normalize, normalize_and_activate
from fulgurite.ops.resnet.conv import Fp8Conv, FusedConv

from ..ops.calls import CALLS, both_ways, make_call


def launch_everything():
    for name in CALLS:
        both_ways(*make_call(name, "cpu"))
    images = torch.zeros(2, 5, 1, 1, dtype=torch.uint8)  # sizes of 1 become constants
    Augment(dtype=torch.bfloat16)(images)
    Augment(padding="edge")(images)
    Augment(size=1, saturation=0.1, solarize=1, mixup=1, erase=1)([torch.zeros(1, 1, 1, dtype=torch.uint8)])
    Augment(size=2, crop_area=(0.5, 1))([images[0]] * 2)
    mixing = Augment(mixup=1)
    mixing.mix_labels(torch.arange(2), mixing.sample(images), 2)
    faces = torch.zeros(2, 3, 16, 16, dtype=torch.uint8)
    for staged in (False, True):  # as on a GPU, where the warp draws its own noise
        with mock.patch.object(warp_launch, "_can_stage", return_value=staged):
            warp = warp_launch.AffineWarp(faces, faces.float(), torch.zeros(18, 2), None, "zeros")
        warp.run(faces, faces.float(), None, (2**63, 4))
    for size in ((1, 1), (128, 112)):
        blur(torch.zeros(2, *size, dtype=torch.float16), 1, 1)
    one = torch.ones(1, 1, dtype=torch.float16, requires_grad=True)
    functional.combined_margin(one, torch.tensor([0]), slope="unit").backward()
    functional.svm_loss(one, torch.tensor([0]), reduction="sum").backward()
    functional.smooth_l1_loss(one, one, beta=0, weight=one > 0).backward()
    functional.svm_loss(one.bfloat16(), torch.tensor([0])).backward()
    functional.cscm_weights(one[None, None], one > 0, one, torch.zeros(1, 5, dtype=torch.int64))
    with torch.autocast("cpu"):
        functional.margin_softmax_loss(one, one, torch.tensor([0])).backward()


def train_heads():
    """Two steps each, since only the second finds normalised centres to refresh."""
    for width, autocast, options, settings in [
        (70, True, {}, {}),
        (70, True, {"momentum_dtype": torch.bfloat16}, {"sub_centers": 3, "scale": 128}),
        (70, True, {"momentum": 0}, {"sample_rate": 0.5}),
        (70, False, {}, {}),
        (512, True, {"momentum_dtype": torch.bfloat16}, {}),
    ]:
        embeddings, labels = torch.randn(3, width, requires_grad=True), torch.arange(3)
        head = MarginSoftmaxLoss(13, width, **settings)
        optimizer = CenterSGD(head, lr=0.1, sparse=False, **options)
        for _ in range(2):
            with torch.autocast("cpu", enabled=autocast):
                loss = head(embeddings, labels)
            loss.backward()
            optimizer.step()


def train_a_backbone():
    net = IResNet(18, embedding_size=2, image_size=(5, 3)).bfloat16()
    net._fused_trunk(torch.randn(2, 3, 5, 3).bfloat16()).sum().backward()
    merge_splits(torch.zeros(2, 2000, 64), peak=True)


def convolve():
    """The widest tiles of each kernel, which only Hopper runs."""
    for kind, width, stride in [(Fp8Conv, 256, 1), (Fp8Conv, 64, 2), (FusedConv, 128, 1)]:
        block = ResidualBlock(width, width, stride)
        conv, x = kind(block.conv2), torch.zeros(256, width, 2, 2).bfloat16()
        x = normalize_and_activate(x, block.bn2, block.prelu, after=conv)
        join_and_normalize(x, block.bn3, block.bn1, before=conv)[0].sum().backward()


def main(capability):
    shared = {}
    build = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = build(kernel, *args, grid=grid, warmup=True, **options)
        assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
        name = f"{kernel.__module__}.{kernel.__name__}"
        shared[name] = max(shared.get(name, 0), compiled.metadata.shared)

    triton.JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    for module in [module for name, module in sys.modules.items() if name.startswith("fulgurite.ops.")]:
        if hasattr(module, "use_triton"):
            module.use_triton = lambda *tensors: True
    launch_everything()
    train_heads()
    train_a_backbone()
    if capability >= 90:
        convolve()
    print(json.dumps(shared))


if __name__ == "__main__":
    assert "TRITON_INTERPRET" not in os.environ
    main(int(sys.argv[1]))
