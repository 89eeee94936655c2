"""Backbones with arcface_torch's state-dict keys, which train through fused kernels on a GPU."""

from .iresnet import IResNet, iresnet18, iresnet34, iresnet50, iresnet100, iresnet200

__all__ = ["IResNet", "iresnet18", "iresnet34", "iresnet50", "iresnet100", "iresnet200"]
