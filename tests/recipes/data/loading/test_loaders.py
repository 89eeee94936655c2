import gc
import multiprocessing
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from fulgurite.recipes.config import planning
from fulgurite.recipes.data.loading.loaders import ShuffledBatches, ordered_batches
from fulgurite.recipes.data.loading.module import ImageData
from fulgurite.recipes.data.sources.layouts import find_images
from fulgurite.recipes.errors import UserError

from ..folders import crowd, write_people


def prepared(folder, **settings):
    data = ImageData(**{"image_size": (4, 2), "batch_size": 4, "num_workers": 0} | settings)
    files = find_images(folder)
    data.tally.total = len(files)
    data.train_set = data.load(files)
    return data


@given(st.integers(2, 60), st.integers(2, 9), st.integers(1, 4))
def test_ranks_get_equal_and_disjoint_batches(images, batch_size, world_size):
    samplers = [ShuffledBatches(images, batch_size, 3, rank, world_size) for rank in range(world_size)]
    ranks = torch.tensor([list(sampler) for sampler in samplers])
    assert ranks.shape[1] == len(samplers[0])
    assert 2 <= ranks.shape[2] <= batch_size
    assert len(ranks.unique()) == min(images, ranks.numel()) > images - batch_size * world_size
    shares = [ordered_batches(images, batch_size, rank, world_size) for rank in range(world_size)]
    assert sorted(index for share in shares for batch in share for index in batch) == list(range(images))


def test_streamed_batches_equal_cached_ones(tmp_path):
    write_people(tmp_path, crowd(3, 3))
    state = torch.get_rng_state()
    cached = list(prepared(tmp_path).train_dataloader())
    streamed = list(prepared(tmp_path, cache_gib=0, num_workers=1).train_dataloader())
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(streamed, cached)
    for images, labels in (cached[0], streamed[0]):
        assert (images.shape, images.dtype, labels.dtype) == ((4, 3, 4, 2), torch.uint8, torch.int64)
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert images.is_pinned() == torch.cuda.is_available()
        assert images[:, 0, 0, 0].tolist() == labels.tolist()


@pytest.mark.slow
def test_batches_stay_right_while_the_workers_go_on_and_after_a_pass_is_cut_short(tmp_path):
    write_people(tmp_path, crowd(7, 9))
    cached, streamed = prepared(tmp_path), prepared(tmp_path, cache_gib=0, num_workers=2)
    for data in (cached, streamed):
        data.val_set, _ = data.load_checked(find_images(tmp_path))
    for make in (ImageData.train_dataloader, ImageData.val_dataloader):
        loader = make(streamed)
        abandoned = iter(loader)
        next(abandoned)
        torch.testing.assert_close([*loader, *loader], 2 * list(make(cached)))


def test_workers_end_by_themselves_when_their_loader_is_collected(tmp_path):
    data = prepared(write_people(tmp_path, crowd(2, 4)), cache_gib=0, num_workers=1)
    others = set(multiprocessing.active_children())
    data.cycle = data.train_dataloader()
    list(data.cycle)
    (worker,) = set(multiprocessing.active_children()) - others
    del data
    gc.collect()
    worker.join(30)
    assert worker.exitcode == 0


def test_too_little_shared_memory_is_named(tmp_path, monkeypatch):
    loader = prepared(write_people(tmp_path, crowd(2, 4)), cache_gib=0, num_workers=1).train_dataloader()
    monkeypatch.setattr(torch.Tensor, "share_memory_", Mock(side_effect=RuntimeError("No space left")))
    with pytest.raises(UserError, match=r"Lower data\.num_workers"):
        next(iter(loader))


def test_workers_decode_in_order_and_report_failures(tmp_path):
    write_people(tmp_path, crowd(4, 130))
    broken = tmp_path / "p002/p002_0007.png"
    broken.write_bytes(b"")
    data = prepared(tmp_path, num_workers=2)
    expected = [[person, number] for person in range(4) for number in range(1, 131)]
    expected.remove([2, 7])
    assert data.train_set.pixels[:, 0, 0, :2].tolist() == expected
    assert data.train_set.labels.tolist() == [person for person, _ in expected]
    assert data.unreadable == [str(broken)]


@pytest.mark.parametrize("settings", [{}, {"cache_gib": 0, "num_workers": 1}], ids=["cached", "streamed"])
def test_one_percent_may_be_unreadable_and_no_more(tmp_path, caplog, settings):
    write_people(tmp_path, crowd(2, 50))
    (tmp_path / "p000/p000_0050.png").write_bytes(b"")
    loader = prepared(tmp_path, **settings).train_dataloader()
    for images, labels in [*loader, *loader]:
        assert images[:, 0, 0, 0].tolist() == labels.tolist()
        assert len(labels) == 4
    assert caplog.text.count("p000_0050.png") == 1

    (tmp_path / "p001/p001_0001.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"^Over 1% .* 2 of 100") as error:
        list(prepared(tmp_path, **settings).train_dataloader())
    assert "p001_0001.png" in str(error.value)


def test_what_other_ranks_found_counts_too(tmp_path, monkeypatch):
    def gather(found, own):
        found[:] = [own, {"a.png": "empty"}, {"b.png": "empty"}]

    loader = prepared(write_people(tmp_path, crowd(2, 50)), cache_gib=0).train_dataloader()
    three_ranks = Mock(get_world_size=lambda: 3, all_gather_object=gather)
    monkeypatch.setattr("fulgurite.recipes.data.loading.loaders.dist", three_ranks)
    with pytest.raises(UserError, match="2 of 100"):
        next(iter(loader))


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch[1].tolist())
        return self.weight * 1

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(folder, cache_gib, checkpoint=None, callbacks=(), **limits):
    data, model = prepared(folder, cache_gib=cache_gib), Recorder()
    data.val_set, _ = data.load_checked(find_images(folder))
    trainer = Trainer(
        accelerator="cpu",
        logger=False,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **limits,
    )
    trainer.fit(model, data, ckpt_path=checkpoint)
    return trainer, model.seen


@pytest.mark.slow
@pytest.mark.filterwarnings("error:You're resuming", "ignore:Be aware that when using")
@pytest.mark.parametrize(
    ("cache_gib", "when"),
    [
        (1, {"every_n_train_steps": 2}),
        (0, {"every_n_train_steps": 2}),
        (1, {"save_on_train_epoch_end": True}),
        (1, {"save_on_train_epoch_end": False}),
    ],
)
def test_a_resumed_run_sees_the_unbroken_runs_batches(tmp_path, cache_gib, when):
    folder = write_people(tmp_path / "data", crowd(13, 1))
    saver = ModelCheckpoint(tmp_path / "run", "{step}", auto_insert_metric_name=False, save_top_k=-1, **when)
    _, unbroken = fit(folder, cache_gib, callbacks=[saver], max_epochs=3)
    assert len({str(batch) for batch in unbroken}) == 9
    checkpoints = list((tmp_path / "run").iterdir())
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        assert fit(folder, cache_gib, checkpoint, max_epochs=3)[1] == unbroken[int(checkpoint.stem) :]


def test_a_run_stopped_by_max_steps_goes_on_where_it_was(tmp_path):
    folder = write_people(tmp_path / "data", crowd(13, 1))
    trainer, first = fit(folder, 1, max_steps=4)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert first + fit(folder, 1, tmp_path / "last.ckpt", max_steps=8)[1] == fit(folder, 1, max_steps=8)[1]


@pytest.mark.parametrize(
    "setting", ["image_size=112.5", "image_size=[0,5]", "batch_size=2.5", "num_workers=-1"]
)
def test_senseless_settings_are_named(setting):
    with pytest.raises(UserError, match=f"data.{setting.partition('=')[0]}"):
        planning.plan("train", ["recipe=face", f"data.{setting}"])


def test_a_batch_of_one_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"data\.batch_size"):
        prepared(write_people(tmp_path, crowd(2, 1)), batch_size=1).train_dataloader()
