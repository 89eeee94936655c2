"""Augment a batch and extract its backbone features, with a cache for a frozen backbone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fulgurite import Augment
from fulgurite.seeding import seeded_generator

from .batches import Batch, View, ViewCache
from .model.regions import Regions, mirrored
from .model.trunk import Trunk


class ViewFeatures(NamedTuple):
    """One round of a batch: each image's features and normalised pixels, and the boxes that fit them."""

    features: list[Tensor]
    images: dict[int, Tensor]  # by place in the batch; not those whose features were kept
    regions: Regions


class FeatureExtractor:
    """Runs the backbone once for each size in a batch, so that no image is padded.

    Args:
        trunk: The backbone.
        augment: Normalises and, in training, distorts. It does not mirror: views do.
        cache: For a frozen backbone's features of undistorted views.
    """

    def __init__(self, trunk: Trunk, augment: Augment, cache: ViewCache) -> None:
        self.trunk, self.augment, self.cache = trunk, augment, cache

    def __call__(
        self, batch: Batch, views: Sequence[View], *, distort: bool = False, trace: bool = False
    ) -> ViewFeatures:
        """Extract the features of one round of ``views``. With ``trace``, the images get a gradient."""
        reuse = self.trunk.frozen and not (distort or trace)
        features = {
            place: self.cache[view] for place, view in enumerate(views) if reuse and view in self.cache
        }
        images, regions = self.prepare(batch, views, distort, skip=set(features))
        # On a CPU, batching gains a large backbone nothing, and would tie the kept bits to the batch.
        singly = self.trunk.frozen and batch.pixels.device.type == "cpu"
        groups = defaultdict(list)
        for place, image in images.items():
            image.requires_grad_(trace)
            groups[place if singly else views[place].size].append(place)
        for places in groups.values():
            inputs = torch.cat([images[place] for place in places])
            outputs = self.trunk(inputs.contiguous(memory_format=torch.channels_last)).to(inputs.dtype)
            for place, x in zip(places, outputs, strict=True):
                features[place] = x
                if reuse and str(views[place].path) not in batch.failures:
                    self.cache.keep(views[place], x)
        return ViewFeatures([features[place] for place in range(len(views))], images, regions)

    def prepare(
        self, batch: Batch, views: Sequence[View], distort: bool, skip: set[int]
    ) -> tuple[dict[int, Tensor], Regions]:
        """Give the normalised images, but for the places in ``skip``, and the boxes moved with them."""
        self.augment.train(distort)
        boxes, valid = batch.regions[:2]
        boxes = mirror_as(boxes.clone() if distort else boxes, views)
        pixels, images = batch.images(), {}
        for place, view in enumerate(views):
            if place in skip:
                continue
            image = pixels[view.path, view.size]
            image = image.flip(3) if view.mirrored else image
            if not distort:
                images[place] = self.augment(image)
                continue
            # Keyed on the photo, so that the draws do not depend on how batches are shared among ranks.
            generator = seeded_generator(
                image.device, self.augment.seed or 0, batch.epoch, batch.indices[place]
            )
            params = self.augment.sample(image, generator=generator)
            images[place] = self.augment(image, params)
            extent = torch.tensor(view.size[::-1] * 2).to(image.device, non_blocking=True)
            boxes[place] = self.augment.move_boxes(boxes[place, None] * extent, params, view.size)[0] / extent
        if distort:
            remains = (boxes[..., 2:] - boxes[..., :2] > 1e-4).all(2)
            boxes, valid = boxes.where(remains[..., None], batch.regions.boxes), valid & remains
        return images, batch.regions._replace(boxes=boxes, valid=valid)


def mirror_as(boxes: Tensor, views: Sequence[View]) -> Tensor:
    """Flip ``boxes`` ``[B, R, 4]`` horizontally where their view is mirrored."""
    if not any(view.mirrored for view in views):
        return boxes
    flags = torch.tensor([[[view.mirrored]] for view in views]).to(boxes.device, non_blocking=True)
    return mirrored(boxes).where(flags, boxes)
