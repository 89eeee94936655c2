"""Triton kernels and their launchers: no checks, no autograd."""
