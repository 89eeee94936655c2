"""``fulgurite preview recipe=wsddn``."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...config.planning import Plan
from ...data.images.resized import decode_image
from ...inspection.preview import Source, draw_preview, file_source
from ..annotations.collection import read_photos
from ..builder import check_augment, image_sizes_of
from ..synthetic import built_in_scenes

_MAX_OPENED = 500  # of a split


def preview(plan: Plan) -> None:
    check_augment(plan)
    draw_preview(plan, _built_in_images, image_sizes_of(plan), _photos)


def _built_in_images(size: tuple[int, int]) -> Tensor:
    photos = built_in_scenes()[0].val
    return torch.from_numpy(np.stack([decode_image(str(photo.path), size, "pad") for photo in photos]))


def _photos(plan: Plan, root: Path) -> list[Source]:
    """List the annotated photos in a seeded order. The set's folder may hold masks too."""
    data, seed = plan.config["data"], plan.config["seed"]
    photos = read_photos(data | {"limit": data["limit"] or _MAX_OPENED}, seed)
    return [file_source(photos[index].path) for index in np.random.default_rng(seed).permutation(len(photos))]
