"""Random generators keyed on integers, so that draws can be repeated without saving their state."""

import hashlib

import torch


def seeded_generator(device: torch.device | str, *key: int) -> torch.Generator:
    """Make a generator whose stream depends on every integer of ``key``, and on their order."""
    digest = hashlib.blake2b(repr([int(part) for part in key]).encode(), digest_size=8).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest, "little"))
