import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

from fulgurite.recipes.config import planning
from fulgurite.recipes.wsddn.builder import build_model
from fulgurite.recipes.wsddn.photos import Photo
from fulgurite.recipes.wsddn.predictor import Predictor

from ..running import refusal
from ..wsddn.model.samples import random_boxes
from ..wsddn.model.test_trunks import write_dinov2
from .detectors import SMALL
from .models import answers, noise, run, save_checkpoint


@pytest.mark.parametrize(
    "overrides",
    [
        ("backbone=tiny", "model.pooling=max", "refinement=none"),
        ("backbone=dinov2", "backbone.name=dino", "refinement=mist", "solver.refinement_lr_factor=10"),
    ],
)
def test_the_exported_files_suffice_to_find_what_predict_does(overrides, cwd):
    write_dinov2(cwd / "dino")
    plan = planning.plan("train", [*SMALL, *overrides, "test.flip=false", "data.num_workers=0"])
    model = build_model(plan, 3, "32-true")
    model.detector.context.weighting.batches_seen = 10**6
    for parameter in model.detector.streams.output.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    save_checkpoint("a.ckpt", plan, list("abc"), **model.modules())
    content = torch.load("a.ckpt")
    content["fulgurite"]["student"] = {"version": 1}  # it has trained
    torch.save(content, "a.ckpt")
    about = run("export", "a.ckpt", cwd / "out", "test.stage=first")
    assert about["stage"] == "first"
    assert about["onnx"]["inputs"] == {
        "data": ["batch", 3, "height", "width"],
        "proposals": ["batch", "boxes", 4],
    }

    Image.fromarray(pixels := noise(56, 112, 3)).save("a.png")
    proposals = random_boxes(19).numpy() * np.float32([112, 56, 112, 56])
    predictor = Predictor(
        planning.plan("predict", ["checkpoint=a.ckpt", "test.stage=first"]), torch.device("cpu"), "32-true"
    )
    ((_, wanted),) = predictor.detect([Photo(cwd / "a.png", "a.png", 1, (56, 112))], [proposals])

    image = ((pixels - about["preprocessing"]["mean"]) / about["preprocessing"]["std"]).transpose(2, 0, 1)
    padded = np.pad(proposals, ((0, 4), (0, 0)))
    outputs = answers(cwd / "out", data=[-image, image], proposals=[padded[::-1], padded])
    scores, boxes = (torch.from_numpy(output[1]) for output in outputs)
    assert not scores[19:].any()
    rows, labels = (scores > 1e-5).nonzero().T
    kept = batched_nms(boxes[rows], scores[rows, labels], labels, about["nms"])
    assert len(kept) > 3 and labels[kept].tolist() == wanted.labels.tolist()
    np.testing.assert_allclose(scores[rows, labels][kept], wanted.scores, atol=1e-4)
    np.testing.assert_allclose(boxes[rows][kept], wanted.boxes, atol=1e-2)


def test_predict_refuses_other_recipes_keys(cwd, capsys):
    save_checkpoint("a.ckpt", planning.plan("train", SMALL), ["a"])
    assert "top= is for classify" in refusal(capsys, "predict", "checkpoint=a.ckpt", "input=.", "top=1")
