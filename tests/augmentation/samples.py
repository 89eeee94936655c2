"""Images and draws for comparing single steps with torchvision's."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from fulgurite import Augment


def photo(height, width, channels=3):
    """Smooth shapes under fine grain, in uint8."""
    shapes = F.interpolate(torch.rand(1, channels, 4, 5), (height, width), mode="bilinear")[0]
    return (shapes * 200 + 10 + torch.rand(channels, height, width) * 40).byte()


def photos(count, height=13, width=18, channels=3):
    return torch.stack([photo(height, width, channels) for _ in range(count)])


def applied(images, device, **fields):
    """The images after only these steps, on the CPU."""
    augment, images = Augment().eval(), images.to(device)
    fields = {name: torch.as_tensor(value).to(device) for name, value in fields.items()}
    return augment(images, replace(augment.sample(images), **fields)).cpu()
