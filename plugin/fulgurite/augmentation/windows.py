"""The box of an image that fits it to the output."""

import torch
from torch import Tensor


def fitted_windows(sizes: Tensor, size: tuple[int, int], fit: str, crop_fraction: float) -> Tensor:
    """Give the box ``[N, 4]`` of each image that fills an output of ``size``. ``sizes`` is ``[2, N]``.

    The resized image and its offset are whole pixels, rounded as torchvision's ``Resize`` and ``CenterCrop``
    round them. To pad, the box reaches beyond the image.
    """
    (rows, columns), (height, width) = sizes, size
    if fit == "stretch":
        return torch.stack([torch.zeros_like(rows)] * 2 + [columns, rows], 1)
    if fit == "crop":
        least_height, least_width = (int(side / crop_fraction + 1e-6) for side in size)
        new_width = (least_height * columns / rows).floor().clamp_min(least_width)
        new_height = (least_width * rows / columns).floor().clamp_min(least_height)
        left, top = ((new_width - width) / 2).round(), ((new_height - height) / 2).round()
    else:
        new_width = (height * columns / rows).round().clamp(1, width)
        new_height = (width * rows / columns).round().clamp(1, height)
        left, top = ((new_width - width) / 2).floor(), ((new_height - height) / 2).floor()
    across, down = columns / new_width, rows / new_height
    return torch.stack([left * across, top * down, (left + width) * across, (top + height) * down], 1)
