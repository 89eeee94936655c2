from collections import Counter

import numpy as np
import pytest
import torch

from fulgurite.recipes.data.loading.loaders import BalancedBatches, ShuffledBatches
from fulgurite.recipes.errors import UserError

from ...faults.jobs import job
from ...running import TINY, checkpoint
from ..folders import crowd, write_people
from .test_loaders import prepared

SKEWED = [200, 40, 9, 5, 4, 3, 2, 1, 1, 1, 1]


def sampler(sizes, rank=0, ranks=1, position=(0, 0), seed=3):
    """Of four identities with three images each."""
    labels = np.random.default_rng(0).permutation(np.repeat(2 * np.arange(len(sizes)), sizes))
    return BalancedBatches(len(labels), 12, seed, rank, ranks, lambda: position, labels=labels, photos=3)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("sizes", [SKEWED, [50, 2, 7], [1, 1]])
def test_a_batch_has_p_identities_of_k_images(sizes, ranks):
    samplers = [sampler(sizes, rank, ranks) for rank in range(ranks)]
    steps = np.array(list(zip(*samplers, strict=True))).reshape(-1, ranks, 4, 3)
    assert len(steps) == len(samplers[0]) == len(ShuffledBatches(sum(sizes), 12, world_size=ranks))
    people = samplers[0].labels[steps] // 2
    assert (people == people[..., :1]).all()
    for images, (person, *_) in zip(steps.reshape(-1, 3), people.reshape(-1, 3), strict=True):
        assert len(set(images)) == min(3, sizes[person])
    assert all(len(np.unique(batch)) == min(4, len(sizes)) for batch in people.reshape(-1, 12))
    if len(sizes) >= 4 * ranks:
        assert all(len(np.unique(step)) == 4 * ranks for step in people)


def test_identities_come_equally_often_and_no_image_returns_before_its_mates():
    epochs = np.array([list(sampler(SKEWED, position=(epoch, 0))) for epoch in range(120)])
    labels = sampler(SKEWED).labels
    shares = np.array(list(Counter(labels[epochs].flat).values())) / epochs.size
    assert shares == pytest.approx([1 / len(SKEWED)] * len(SKEWED), rel=0.1)
    assert len(np.unique(epochs)) == len(labels)
    counts = np.bincount(epochs[0].ravel(), minlength=len(labels))
    assert all(np.ptp(counts[labels == person]) <= 1 for person in set(labels))


def test_the_order_follows_from_the_seed_and_the_position_alone():
    whole = list(sampler(SKEWED, 1, 2, (5, 0)))
    assert list(sampler(SKEWED, 1, 2, (5, 4))) == whole[4:]
    assert list(sampler(SKEWED, 1, 2, (6, 0))) != whole != list(sampler(SKEWED, 1, 2, (5, 0), seed=4))


def test_cached_and_streamed_batches_are_balanced_alike(tmp_path):
    write_people(tmp_path, crowd(3, 4))
    cached, streamed = (
        list(prepared(tmp_path, photos_per_identity=2, cache_gib=gib).train_dataloader()) for gib in (1, 0)
    )
    torch.testing.assert_close(streamed, cached)
    assert [sorted(Counter(labels.tolist()).values()) for _, labels in cached] == [[2, 2]] * 3


@pytest.mark.parametrize(("photos", "cure"), [(3, 6), (4, 8), (5, 10)])
def test_a_batch_is_a_multiple_of_k(photos, cure, tmp_path):
    with pytest.raises(UserError, match=f"such as data.batch_size={cure}"):
        prepared(write_people(tmp_path, crowd(2, 2)), photos_per_identity=photos).train_dataloader()


@pytest.mark.slow
def test_a_run_on_two_processes_resumes_exactly_in_mid_epoch(faces, cwd):
    both = ["trainer=cpu", "trainer.devices=2", "logger=csv", "trainer.max_steps=7"]
    line = ["train", *TINY, *both, f"data.root={faces}", "data.batch_size=4", "data.photos_per_identity=2"]
    line += ["schedule=constant", "schedule.warmup_epochs=0"]
    for arguments in (
        [*line, "output_dir=whole"],
        [*line, "output_dir=cut", "trainer.max_steps=3"],
        ["train", "resume=cut", *both],
    ):
        status, output = job(arguments)
        assert status == 0, output
    resumed, whole = (dict(checkpoint(cwd / name)["state_dict"]) for name in ("cut", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
