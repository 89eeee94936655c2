"""The fused layers of an IResNet in training."""
