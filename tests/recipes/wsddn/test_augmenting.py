"""Each setting of ``Augment`` works in the detector, or is refused."""

import copy
import inspect
from dataclasses import replace

import pytest
import torch

from fulgurite import Augment
from fulgurite.recipes import UserError
from fulgurite.recipes.config import planning
from fulgurite.recipes.wsddn.batches import BatchRequest, PhotoReader
from fulgurite.recipes.wsddn.builder import build_model

from ..running import refusal
from .test_inference import BOX, photo  # noqa: F401
from .test_recipe import BOTH_STAGES, TINY

# ruff: noqa: F811 (fixtures)
MOVING = {"vertical_flip": 1, "shear": 9, "perspective": 0.4, "degrees": 9, "max_shift": 9, "max_zoom": 1.4}
MOVING |= {"crop_area": [0.7, 0.8], "elastic_amplitude": 9}
STILL = dict.fromkeys(("color_offset", "color_gain", "color_ramp", "brightness", "contrast", "hue"), 0.5)
STILL |= dict.fromkeys(
    ("saturation", "grayscale", "solarize", "blur", "low_resolution", "crop_pad", "erase"), 1
)
REFUSED = {
    "policy": "rand",
    "mixup": 0.2,
    "cutmix": 1,
    "size": 9,
    "fit": "pad",
    "crop_fraction": 0.9,
    "views": 2,
}


@pytest.fixture(scope="module")
def plan():
    return planning.plan("train", [*TINY, *BOTH_STAGES, "data.scales=[56]"])


def model_with(plan, **settings):
    config = copy.deepcopy(plan.config)
    config["augment"] |= {"perspective_probability": 1, "crop_pad_area": [0.05, 0.1], **settings}
    return build_model(replace(plan, config=config), 2, "32-true")


def test_no_setting_is_overlooked():
    named = {
        *MOVING,
        *STILL,
        *REFUSED,
        "flip",
        "antialias",
        "resize",
        "padding",
        "mean",
        "std",
        "dtype",
        "seed",
    }
    details = (
        "probability",
        "_area",
        "_aspect",
        "_radius",
        "_scale",
        "_sigma",
        "_threshold",
        "_ops",
        "_magnitude",
    )
    assert not [
        key for key in inspect.signature(Augment).parameters if key not in named and not key.endswith(details)
    ]


@pytest.mark.parametrize("key", [*MOVING, *STILL])
def test_a_distortion_reaches_the_first_stage_and_its_proposals(key, plan, photo):
    model = model_with(plan, mean=0, std=1, **{key: (MOVING | STILL)[key]})
    views = [model.scales.view(photo, 56, False)]
    (batch,) = PhotoReader([photo], [BOX], 2).read([BatchRequest([0], [views])])
    batch.pixels[1::3] //= 2  # so that it has a hue
    plain, _ = model.extractor.prepare(batch, views, False, set())
    images, regions = model.extractor.prepare(batch, views, model.distorts, set())
    assert not torch.allclose(images[0], plain[0], atol=1e-3)
    assert torch.allclose(regions.boxes, batch.regions.boxes, atol=1e-4) == (key in STILL)
    if key in MOVING:
        rows, columns = (images[0][0, 0] > 0.5).nonzero().T
        bright = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
        box = regions.boxes[0, 0] * torch.tensor(views[0].size[::-1] * 2)
        torch.testing.assert_close(box, bright, atol=1.2, rtol=0)


@pytest.mark.parametrize("key", REFUSED)
def test_what_proposals_cannot_follow_is_refused(key, plan):
    with pytest.raises(UserError, match=f"augment.{key}={REFUSED[key]} does not apply"):
        model_with(plan, **{key: REFUSED[key]})


@pytest.mark.parametrize("setting", ["augment.antialias=false", "augment.policy=trivial"])
def test_preview_refuses_as_training_does(setting, cwd, capsys):
    assert "does not apply to recipe=wsddn" in refusal(capsys, "preview", "recipe=wsddn", setting)


def test_the_defaults_keep_features_and_the_students_mosaics_as_they_were_tuned(plan):
    model = model_with(plan)
    assert not model.distorts and not model.student.augment.antialias
