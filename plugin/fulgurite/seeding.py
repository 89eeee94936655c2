"""Random generators keyed on integers, so that draws can be repeated without saving their state."""

import hashlib

import torch


def seeded_generator(device: torch.device | str, *key: int) -> torch.Generator:
    """Make a generator whose stream depends on every integer of ``key``, and on their order."""
    digest = hashlib.blake2b(repr([int(part) for part in key]).encode(), digest_size=8).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest, "little"))


def seed_default_generators(device: torch.device, seed: int) -> None:
    """Seed the CPU and ``device`` as ``torch.manual_seed`` does, which is too slow to call at every step.

    That also queues a call for each kind of accelerator that is not in use, and formats the stack for each.
    """
    if device.type not in ("cpu", "cuda"):
        torch.manual_seed(seed)
        return
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
