"""Open a model as the commands do."""

import numpy as np
import pytest

from fulgurite.recipes.config import planning
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.inference.network import Network


def network(name, *overrides):
    return Network(planning.plan("eval", [f"checkpoint={name}", "mirror=false", *overrides]))


def refusal(name, *overrides):
    with pytest.raises(UserError) as caught:
        network(name, *overrides)
    return str(caught.value)


def assert_same_direction(embeddings, expected):
    expected = np.asarray(expected)
    np.testing.assert_allclose(
        embeddings, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=2e-5
    )
