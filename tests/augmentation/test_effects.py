"""What the settings are said to do is what they do, for every setting there is."""

import inspect

import pytest
import torch

from fulgurite import Augment
from fulgurite.augmentation.effects import distorts, moves_at_random
from fulgurite.augmentation.settings import Settings

PARAMETERS = inspect.signature(Settings).parameters
# A setting that is not listed gets 0.5.
VALUES = {
    **dict.fromkeys([name for name, each in PARAMETERS.items() if type(each.default) is tuple], (0.5, 0.6)),
    **{"size": 12, "max_zoom": 2, "crop_area": (0.3, 0.6), "policy": "rand", "policy_ops": 3, "seed": 1},
    **{
        "dtype": torch.float64,
        "resize": True,
        "antialias": False,
        "padding": "edge",
        "fit": "pad",
        "views": 1,
    },
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_each_setting_alone(name):
    torch.manual_seed(0)
    augment = Augment(**{"size": 16, name: VALUES.get(name, 0.5)})
    images, points = torch.rand(32, 3, 16, 16), torch.tensor([[3.0, 5.0]]).expand(32, 1, 2)
    drawn, fixed = augment.sample(images), augment.eval().sample(images)
    differs = not torch.allclose(augment.train()(images, drawn), augment.eval()(images, fixed), atol=1e-5)
    assert distorts(augment) == differs
    if augment.policy or augment.mixes:  # points cannot follow these
        assert moves_at_random(augment)
    else:
        places = [augment.move_points(points, params, (16, 16)) for params in (drawn, fixed)]
        assert moves_at_random(augment) == (not torch.allclose(*places, atol=1e-4))
