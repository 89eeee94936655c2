"""One WSDDN training step on VGG16, a 688×917 image and 2,000 boxes: ``python scripts/bench_wsddn.py``."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import open_benchmark, parse_options, shared_options
from timing import DEVICE, ON_GPU, Step
from torch import Tensor, nn
from torchvision.models import vgg16
from torchvision.ops import roi_pool

from fulgurite.recipes.config import planning
from fulgurite.recipes.wsddn.batches import Batch, View
from fulgurite.recipes.wsddn.builder import build_model
from fulgurite.recipes.wsddn.model.regions import Regions, Tags

CLASSES, PRESENT = 20, (2, 9, 15)
PRECISION = "bf16-mixed" if ON_GPU else "32-true"  # most CPUs only emulate half precision
OURS = (
    "recipe=wsddn data.root=. backbone=vgg16 backbone.pretrained=false backbone.dilated=false "
    "model.pooling=max model.dropout=0.5 cscm=learned cscm.start_batch=0 refinement=none"
)


def random_boxes_and_labels(count: int) -> tuple[Tensor, Tensor]:
    """Boxes as fractions of the image."""
    torch.manual_seed(0)
    labels = torch.zeros(1, CLASSES)
    labels[0, PRESENT] = 1
    return torch.rand(count, 2, 2).sort(1).values.flatten(1), labels


def stock_step(size: tuple[int, int], count: int, *, tuned: bool) -> Step:
    """Plain WSDDN without CSCM; ``tuned`` adds bf16, channels-last and the fused optimizer."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    with DEVICE:
        vgg = vgg16(num_classes=2 * CLASSES).to(memory_format=layout)  # both streams in one layer
    # Without its last two poolings, the stride is 8.
    trunk = nn.Sequential(*(layer for place, layer in enumerate(vgg.features) if place not in (23, 30)))
    trunk[:10].requires_grad_(False)  # conv1 and conv2, as in the recipe
    optimizer = torch.optim.SGD(
        [p for p in vgg.parameters() if p.requires_grad], 1e-6, 0.9, fused=tuned or None
    )
    boxes, labels = (x.to(DEVICE) for x in random_boxes_and_labels(count))
    cells = boxes * boxes.new_tensor(size[::-1] * 2) / 8
    image = torch.randn(1, 3, *size).to(DEVICE, memory_format=layout)

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=tuned and ON_GPU):
            logits = vgg.classifier(roi_pool(trunk(image).float(), [cells], 7).flatten(1)).float()
        scores = logits[:, :CLASSES].softmax(1) * logits[:, CLASSES:].softmax(0)
        F.binary_cross_entropy(scores.sum(0, keepdim=True).clamp(1e-6, 1 - 1e-6), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def our_step(size: tuple[int, int], count: int) -> Step:
    """The recipe's own parts, from uint8 pixels to the optimizer's step."""
    model = build_model(planning.plan("train", OURS.split()), CLASSES, PRECISION)
    modules = nn.ModuleList([model.extractor.trunk, model.detector])
    modules.to(DEVICE).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD([p for p in modules.parameters() if p.requires_grad], 1e-6, 0.9, fused=True)
    boxes, labels = random_boxes_and_labels(count)
    view, pixels = View(Path(), size, False), torch.randint(256, (3 * size[0] * size[1],), dtype=torch.uint8)
    regions = Regions(boxes[None], torch.ones(1, count, dtype=torch.bool), [count])
    batch = Batch([0], [[view]], 0, {view.path: [size]}, pixels, regions, Tags.of(labels), {})
    batch = batch.to(DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            seen = model.extractor(batch, [view])
            loss = model.detector(seen.features, seen.regions, batch.tags)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    options = parse_options(shared_options(__doc__))
    size, count = ((32, 48), 4) if options.toy else ((688, 917), 2000)
    contenders = {
        "Plain WSDDN, float32, as the public trainers run": partial(stock_step, size, count, tuned=False),
        "Plain WSDDN, bfloat16, channels-last, fused SGD": partial(stock_step, size, count, tuned=True),
        "Fulgurite, with CSCM": partial(our_step, size, count),
    }
    with open_benchmark(options, ["torchvision"]) as benchmark:
        benchmark.compare(f"VGG16, {size[0]}×{size[1]}, {count:,} boxes", contenders)


if __name__ == "__main__":
    main()
