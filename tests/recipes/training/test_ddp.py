from unittest import mock

import pytest
import torch

from fulgurite.recipes.training.trainer import build_trainer


@pytest.mark.parametrize(
    ("strategy", "options"),
    [("auto", {}), ("ddp", {}), ("ddp_find_unused_parameters_true", {"find_unused_parameters": True})],
)
def test_ddp_is_built_on_the_current_stream(strategy, options):
    node = {"_target_": "lightning.Trainer", "accelerator": "cpu", "devices": 2, "max_epochs": 1}
    chosen, model = build_trainer(node | {"strategy": strategy}).strategy, torch.nn.Linear(1, 1)
    chosen.model, chosen.determine_ddp_device_ids = model, lambda: [1]  # as on the second GPU
    with (
        mock.patch("fulgurite.recipes.training.distributed.ddp.DistributedDataParallel") as wrapper,
        mock.patch("torch.cuda.stream", side_effect=AssertionError("another stream")),
    ):
        assert chosen._setup_model(model) is wrapper.return_value
    wrapper.assert_called_once_with(model, [1], **options)
