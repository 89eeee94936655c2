"""Fused Triton ops for PyTorch Lightning."""
