"""Dataset classes as users write them, for ``dataset._target_``."""

import io

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset


class Patterns(Dataset):
    """Each class is a pattern, and each of its 5 images adds its own noise."""

    def __init__(self, classes=4, first=0, seed=0, named=True):
        self.targets = [label for label in range(classes) for _ in range(5)]
        self.first, self.seed = first, seed
        if named:
            self.classes = [f"kind {chr(ord('z') - first - label)}" for label in range(classes)]

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        label = self.targets[index]
        pattern, noise = (
            np.random.default_rng(key).integers(0, 128, (13, 11, 3), np.uint8)
            for key in (self.first + label, [self.seed, self.first, index, 1])
        )
        return Image.fromarray(pattern + noise), label


class OneBroken(Patterns):
    def __getitem__(self, index):
        if index == 7:
            raise OSError("the disk is gone")
        return super().__getitem__(index)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Patterns())


def as_tensor(image):
    return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255


def as_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
