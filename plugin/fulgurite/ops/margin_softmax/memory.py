"""Refuse a head that its device cannot hold, before anything is allocated."""

import math
import os

import torch


def capacity(device: torch.device) -> float:
    """All of the device's memory in bytes, used or not; infinite where that is not known."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def check_memory(rows: int, width: int, bytes_per_number: float, device: torch.device, purpose: str) -> None:
    """Raise ``MemoryError`` unless ``rows`` centres fit, at what a number costs for ``purpose``."""
    needed, available = rows * width * bytes_per_number, capacity(device)
    if needed > available:
        raise MemoryError(
            f"{rows:,} centres of {width:,} dimensions need {needed / 2**30:,.1f} GiB {purpose}, "
            f"and {device} has {available / 2**30:,.1f} GiB in all.\n"
            f"Shard them over at least {math.ceil(needed / available):,} times as many devices (sharded=True "
            "under DDP), or use fewer classes, sub-centres or dimensions. A sample_rate saves up to a third."
        )


def training_bytes(moments: float, sample_rate: float, device: torch.device, itemsize: int = 4) -> float:
    """Give the bytes a number takes: itself, its moments and, on a GPU, its normalised copy and a logit.

    A moment of half the centres' ``itemsize`` counts as half of one.
    """
    return itemsize * (1 + moments) + (device.type == "cuda") * (4 if sample_rate == 1 else 2 * sample_rate)
