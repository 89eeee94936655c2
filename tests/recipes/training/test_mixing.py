import copy

import pytest
import torch

from fulgurite import AdaFaceLoss, MarginSoftmaxLoss, MixedLabels
from fulgurite.recipes import UserError
from fulgurite.recipes.training.mixing import heavier_labels, keep_rows_apart, mean_loss

from ..faults.jobs import job
from ..running import TINY, checkpoint, metrics

LABELS = MixedLabels(torch.tensor([0, 1, 2]), torch.tensor([2, 0, 1]), torch.tensor([1.0, 0.25, 0.6]))


def test_a_mixed_image_costs_its_share_of_each_label():
    head, embeddings = MarginSoftmaxLoss.cosface(3, 8), torch.randn(3, 8)
    keep_rows_apart(head)
    first, second, share = LABELS
    wanted = share * head(embeddings, first) + (1 - share) * head(embeddings, second)
    torch.testing.assert_close(mean_loss(head, embeddings, LABELS), wanted.mean())
    assert heavier_labels(LABELS).tolist() == [0, 0, 2]


def test_a_head_moves_its_statistics_once():
    mixed, embeddings = AdaFaceLoss(3, 8, reduction="none"), torch.randn(3, 8)
    plain = copy.deepcopy(mixed)
    mean_loss(mixed, embeddings, LABELS)
    mean_loss(plain, embeddings, LABELS.first)
    torch.testing.assert_close(mixed.norm_mean, plain.norm_mean)


def test_a_loss_that_gives_only_its_mean_is_refused():
    with pytest.raises(UserError, match="Give Identity a `reduction`"):
        keep_rows_apart(torch.nn.Identity())


@pytest.mark.slow
def test_a_sharded_face_head_learns_from_mixed_images_as_a_whole_one_does(faces, cwd):
    line = [
        "train",
        *TINY,
        f"data.root={faces}",
        "augment.mixup=0.4",
        "augment.cutmix=1",
        "trainer.devices=2",
    ]
    for sharded in ("true", "false"):
        status, output = job(
            [*line, "trainer.max_steps=2", f"head.sharded={sharded}", f"output_dir={sharded}_"]
        )
        assert status == 0, output
    assert metrics(cwd / "true_")["train/loss"] == pytest.approx(
        metrics(cwd / "false_")["train/loss"], rel=1e-3
    )
    torch.testing.assert_close(
        *(checkpoint(cwd / name)["state_dict"] for name in ("true_", "false_")), rtol=0, atol=1e-3
    )
