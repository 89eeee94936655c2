"""torchvision's detectors train through the callback, with nothing named."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FasterRCNN, KeypointRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor

from fulgurite import Augment, GPUAugmentation
from fulgurite.data import collate_files

from .recorder import make_trainer
from .test_batch_images import encode
from .test_targets import as_tv_tensors, make_batch

pytestmark = pytest.mark.slow

HEADS = {
    FasterRCNN: dict,
    MaskRCNN: lambda: {"mask_head": nn.Identity(), "mask_predictor": MaskRCNNPredictor(4, 4, 4)},
    KeypointRCNN: lambda: {"keypoint_head": nn.Identity(), "keypoint_predictor": KeypointRCNNPredictor(4, 2)},
}


class Detector(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        backbone = nn.Conv2d(3, 4, 4, 4)
        backbone.out_channels = 4
        self.model = kind(
            backbone,
            min_size=32,
            max_size=64,
            rpn_anchor_generator=AnchorGenerator(((8, 16),), ((1,),)),
            rpn_post_nms_top_n_train=8,
            rpn_post_nms_top_n_test=4,
            box_head=nn.Sequential(nn.Flatten(), nn.Linear(4 * 49, 8)),
            box_predictor=FastRCNNPredictor(8, 4),
            **HEADS[kind](),
        )
        self.losses, self.counts = [], []

    def training_step(self, batch):
        images, targets = batch
        self.counts.append(sum(len(target["boxes"]) for target in targets))
        self.losses.append(sum(self.model(images, targets).values()))
        return self.losses[-1]

    def validation_step(self, batch):
        self.found = self.model(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize(
    ("kind", "form"),
    [(FasterRCNN, "files"), (MaskRCNN, "plain"), (MaskRCNN, "tv_tensors"), (KeypointRCNN, "plain")],
)
def test_a_detector_learns_although_objects_leave(kind, form, size):
    items = [*zip(*make_batch(), strict=True)]
    for image, target in items if form == "tv_tensors" else ():
        wrapped = as_tv_tensors(image, target, "XYXY")
        target |= {"boxes": wrapped["where"], "masks": wrapped["shapes"]}
    if form == "files":
        loader = DataLoader([(encode(image), target) for image, target in items], 3, collate_fn=collate_files)
    else:
        loader = DataLoader(items, 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    augment = Augment(size=size, crop_area=(0.3, 1), flip=0.5, degrees=10, brightness=0.2, seed=0)
    callback = GPUAugmentation(augment, flip_pairs=[(0, 1)])
    make_trainer(callback, max_epochs=40, check_val_every_n_epoch=40).fit(
        module := Detector(kind), loader, loader
    )
    assert min(module.counts) < 6
    assert sum(module.losses[-10:]) < sum(module.losses[:10])
    assert len(module.found) == 3
