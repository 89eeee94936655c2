"""Checkpoints that need no training, and slow references for what they should give."""

import json

import numpy as np
import onnxruntime
import torch
from PIL import Image
from torch import nn

from fulgurite.recipes.backbones import SmallConvNet
from fulgurite.recipes.cli import main

from ... import manual
from ..running import checkpoint

FACE = np.array([[21.0, 26], [43, 24], [33, 38], [24, 50], [42, 48]])


def save_checkpoint(path, plan, class_names, **modules):
    about = {"format": 1, "recipe": plan.config["recipe"], "class_names": class_names}
    state = nn.ModuleDict(modules).state_dict()
    torch.save({"state_dict": state, "fulgurite": about | {"settings": plan.saved()}}, path)
    return path


def settled(backbone, size):
    """With BatchNorm statistics that fit, so that the output depends on the image."""
    torch.optim.swa_utils.update_bn([torch.rand(16, 3, *size) * 2 - 1], backbone)
    return backbone.eval()


def backbone_of(run):
    backbone = SmallConvNet(embedding_size=9, image_size=(13, 11), width=4)
    weights = checkpoint(run)["state_dict"]
    backbone.load_state_dict({name: weights[f"backbone.{name}"] for name in backbone.state_dict()})
    return backbone.eval()


def normalised(files):
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    return torch.from_numpy((pixels.transpose(0, 3, 1, 2) - 127.5) / 127.5).float()


@torch.no_grad()
def reference(run, files, mirror=True):
    backbone, images = backbone_of(run), normalised(files)
    return nn.functional.normalize(backbone(images) + mirror * backbone(images.flip(3))).numpy()


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def run(command, source, folder, *overrides):
    """Give the JSON that the command leaves."""
    assert main([command, f"checkpoint={source}", f"output_dir={folder}", *overrides]) == 0
    return json.loads((folder / ("model.json" if command == "export" else "predict.json")).read_text())


def answers(folder, **inputs):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {name: np.asarray(x, np.float32) for name, x in inputs.items()})


def docs_examples(page):
    """The last is a detector's."""
    return manual.blocks(f"docs/{page}", "python")
