"""Plot what training works with: the augmented photos, the class maps and CSCM's weights."""

import numpy as np
import torch
from PIL.Image import Image, fromarray
from torch import Tensor

from ...tracking.boxes import draw_outline
from ...tracking.plots import captioned_sheet, to_pixels
from ..batches import Batch
from ..builder import Model
from ..data import DetectionData
from .drawing import WHITE, map_tile, sheet, weight_tile

_PHOTOS, _PROPOSALS, _CLASSES_A_PHOTO = 12, 4, 2


def augmented_sheet(model: Model, batch: Batch) -> Image:
    """Plot the batch as the backbone sees it, each image with a few of its proposals."""
    views = batch.rounds[0]
    lacking = {place for place, view in enumerate(views) if view.path not in batch.sizes}
    images, regions = model.extractor.prepare(batch, views, model.distorts, skip=lacking)
    tiles = []
    for place, image in list(images.items())[:_PHOTOS]:
        boxes, tile = regions.boxes[place][regions.valid[place]], _to_pil(model, image)
        some = boxes[len(boxes) // (2 * _PROPOSALS) :: len(boxes) // _PROPOSALS + 1]
        for box in _in_pixels(some, image).tolist():
            draw_outline(tile, box, WHITE, max(1, max(tile.size) // 200))
        tiles.append(np.asarray(tile))
    captions = [[views[place].path.name] for place in images][:_PHOTOS]
    return captioned_sheet("Training photos and some of their proposals", tiles, captions, columns=4)


def cscm_sheets(model: Model, data: DetectionData, device: torch.device) -> tuple[Image, Image]:
    """Plot the class maps and the weights of some tagged validation photos."""
    class_names = data.collection.class_names
    maps, weights, captions = [], [], []
    with torch.inference_mode(False), torch.enable_grad():  # for the gradient map
        for batch in data.sample("val", _PHOTOS):
            batch = batch.to(device)
            seen = model.extractor(batch, batch.rounds[0], trace=True)
            scores = model.detector.streams(seen.features, seen.regions).scores
            image, photo = seen.images[0], data.photos["val"][batch.indices[0]]
            cscm = model.detector.context.inspect(scores, seen.features, [image], seen.regions, batch.tags)
            shown, boxes = _to_pil(model, image.detach()), _in_pixels(seen.regions.boxes[0], image).numpy()
            for slot, label in enumerate(() if batch.failures else photo.tags[:_CLASSES_A_PHOTO]):
                maps.append(map_tile(shown, cscm.maps[0, slot].cpu().numpy()))
                weights.append(weight_tile(shown, boxes, cscm.values[0, :, slot].cpu().numpy()))
                captions.append(f"{class_names[label]}\n{photo.name}")
    return (
        sheet("Class maps, brightest where the class is seen", maps, captions),
        sheet("CSCM weights: the highest in cyan, the lowest below 0 in orange", weights, captions),
    )


def _to_pil(model: Model, image: Tensor) -> Image:
    augment = model.extractor.augment
    return fromarray(to_pixels(image, mean=augment.mean, std=augment.std)[0].permute(1, 2, 0).numpy())


def _in_pixels(boxes: Tensor, image: Tensor) -> Tensor:
    return boxes.cpu() * torch.tensor([image.shape[3], image.shape[2]] * 2)
