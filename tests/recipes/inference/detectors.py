"""Checkpoints of two stages that need no training, and photos for them."""

import json

import numpy as np
import torch
from PIL import Image

from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning
from fulgurite.recipes.wsddn.builder import build_model

from .models import noise

NAMES = ["ant", "bee", "cow"]
SMALL = ("recipe=wsddn", "data.root=x", "model.pool_size=3", "model.hidden=11", "data.scales=[56]")


def save_detector(path, *overrides, thresholds=(0.7, 0.5, 0.6), trained=True):
    """Its student's scores are spread about the ``thresholds``. Unless ``trained``, it has not started."""
    plan = planning.plan("train", [*SMALL, "data.num_workers=0", *(overrides or ["backbone=tiny"])])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = build_model(plan, len(NAMES), "32-true")
        for weight in model.student.network.head.parameters():
            weight.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
    model.student.thresholds.copy_(torch.tensor(thresholds))
    model.thresholds.fill_(1e-4)
    about = {"format": 2, "recipe": "wsddn", "class_names": NAMES, "settings": plan.saved()}
    about |= {"student": {"version": 1}} if trained else {}
    torch.save({"state_dict": model.modules().state_dict(), "fulgurite": about}, path)
    return path


def scene(height, width):
    """Blotches of colour."""
    return np.array(Image.fromarray(noise(5, 7, 3)).resize((width, height), Image.Resampling.BICUBIC))


def predicted(checkpoint, source, folder, *overrides):
    """What the command finds in each photo, under the names that ``Detector`` has."""
    line = ["predict", f"checkpoint={checkpoint}", f"input={source}", f"output_dir={folder}", "trainer=cpu"]
    assert main([*line, "draw=0", *overrides]) == 0
    coco, found = json.loads((folder / "detections.json").read_bytes()), []
    for image in coco["images"]:
        own = [each for each in coco["annotations"] if each["image_id"] == image["id"]]
        boxes = np.reshape([each["bbox"] for each in own], (-1, 2, 2)).cumsum(1).reshape(-1, 4)
        labels = [each["category_id"] - 1 for each in own]
        found.append({"boxes": boxes, "scores": [each["score"] for each in own], "labels": labels})
    return found


def assert_same(given, wanted):
    assert list(map(int, given["labels"])) == list(map(int, wanted["labels"]))
    np.testing.assert_allclose(given["scores"], wanted["scores"], atol=1e-4)
    np.testing.assert_allclose(given["boxes"], wanted["boxes"], atol=0.02, rtol=1e-4)
