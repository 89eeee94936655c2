"""What the module receives, for each kind of batch, stage and precision."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from torch.testing import assert_close
from torchvision import tv_tensors

from fulgurite import Augment, GPUAugmentation

from .recorder import (
    HEIGHT,
    WIDTH,
    Recorder,
    SyncWatcher,
    all_differ,
    fit,
    make_augment,
    make_images,
    make_trainer,
    repeat,
)

Named = namedtuple("Named", "image label")


@dataclass
class Plain:
    image: torch.Tensor
    label: torch.Tensor


@dataclass(frozen=True)
class Frozen:
    image: torch.Tensor
    label: torch.Tensor

    def to(self, device):  # Lightning cannot move a frozen dataclass by itself
        return self


@pytest.mark.parametrize(
    ("pack", "key", "unpack"),
    [
        (lambda x, y: x, "unused", lambda batch: (batch, torch.arange(3))),
        (lambda x, y: (x, y), 0, tuple),
        (lambda x, y: [y, x], 1, reversed),
        (Named, 0, tuple),
        (lambda x, y: {"image": x, "label": y}, "image", dict.values),
        (Plain, "image", lambda batch: vars(batch).values()),
        (Frozen, "image", lambda batch: vars(batch).values()),
    ],
)
def test_each_kind_of_batch_is_augmented_and_the_cached_one_kept(pack, key, unpack):
    images = make_images() / 255
    batch = pack(images.clone(), torch.arange(3))
    for seen in fit(GPUAugmentation(Augment(flip=1), key=key), batch):
        assert type(seen) is type(batch)
        assert_close(tuple(unpack(seen)), (images.flip(-1), torch.arange(3)))
    assert torch.equal(next(iter(unpack(batch))), images)


@pytest.mark.parametrize("stages", [("train",), ("val", "predict"), "test", ()])
def test_only_the_named_stages_are_distorted_and_all_are_normalised(stages):
    augment = Augment(flip=1, mean=0.5, std=0.25).eval()
    trainer = make_trainer(GPUAugmentation(augment, stages=stages), num_sanity_val_steps=1)
    module, loader = Recorder(), repeat(make_images())
    trainer.fit(module, loader, loader)
    trainer.validate(module, loader, verbose=False)
    trainer.test(module, loader, verbose=False)
    trainer.predict(module, loader)

    plain = (make_images() / 255 - 0.5) / 0.25
    counts = {"sanity_check": 1, "train": 2, "validate": 4, "test": 2, "predict": 2}
    for stage, count in counts.items():
        distorted = {"sanity_check": "val", "validate": "val"}.get(stage, stage) in stages
        assert_close(module.seen[stage], [plain.flip(-1) if distorted else plain] * count)
    assert not augment.training
    assert "batch_to_device" not in vars(trainer.strategy)
    assert "convert_input" not in vars(trainer.precision_plugin)


def test_runs_after_a_data_modules_transfer_hooks():
    class Data(LightningDataModule):
        def train_dataloader(self):
            return repeat(make_images())

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch]

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return {"raw": batch[0].to(device)}

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {"image": batch["raw"]}

    module = Recorder()
    make_trainer(GPUAugmentation(Augment(flip=1), key="image")).fit(module, datamodule=Data())
    assert_close(module.seen["train"], [{"image": make_images().flip(-1) / 255}] * 2)


def test_a_skipped_batch_stays_skipped():
    assert fit(GPUAugmentation(make_augment()), None) == []


def test_an_exception_unwraps_and_the_trainer_still_works():
    class Crash(Callback):
        def on_train_batch_end(self, *_):
            raise KeyError("crash")

    trainer, module = make_trainer(GPUAugmentation(Augment(mean=1)), Crash()), Recorder()
    with pytest.raises(KeyError, match="crash"):
        trainer.fit(module, repeat(make_images()))
    assert "batch_to_device" not in vars(trainer.strategy)
    trainer.predict(module, repeat(make_images(), 1))
    assert_close(module.seen["predict"], [make_images() / 255 - 1])


def make_marked(count=4):
    """Images whose channels are a rectangle and each pixel's x and y, with its box, a point and its mask."""
    x, y = torch.meshgrid(torch.arange(57) + 0.5, torch.arange(41) + 0.5, indexing="xy")
    masks = torch.zeros(count, 41, 57, dtype=torch.int64)
    masks[:, 12:21, 15:28] = 7
    return {
        "image": torch.stack([masks[0] / 7, x, y]).repeat(count, 1, 1, 1),
        "boxes": torch.tensor([15.0, 12, 28, 21]).repeat(count, 1, 1),
        "points": torch.tensor([21.5, 16.5]).repeat(count, 1, 1),
        "masks": masks,
    }


def assert_followed(batch):
    for image, box, point, mask in zip(*batch.values(), strict=True):
        rows, columns = (image[0] > 0.5).nonzero().T.float()
        outline = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert_close(box[0], outline, atol=3, rtol=0)
        x, y = point[0].long().tolist()
        assert image[1:, y, x].tolist() == pytest.approx([21.5, 16.5], abs=1.2)
        assert mask.unique().tolist() == [0, 7]
        assert ((mask > 0) != (image[0] > 0.5)).sum() < 0.15 * len(rows)


def make_following(**keys):
    augment = Augment(size=(47, 67), degrees=15, max_shift=6, flip=0.5, elastic_amplitude=6, elastic_radius=7)
    return GPUAugmentation(
        augment, **keys or {"key": "image", "boxes": "boxes", "points": "points", "masks": "masks"}
    )


@pytest.mark.parametrize("container", [torch.clone, list, tuple])
def test_boxes_points_and_masks_follow_in_every_stage(container):
    batch = {name: value if name == "image" else container(value) for name, value in make_marked().items()}
    module = Recorder()
    make_trainer(make_following()).fit(module, repeat(batch), repeat(batch, 1))
    for seen in module.seen["train"] + module.seen["validate"]:
        assert list(map(type, seen.values())) == list(map(type, batch.values()))
        assert_followed(seen)
    assert all_differ(module.seen["train"][0]["points"])
    assert_close(module.seen["validate"][0]["boxes"][0], torch.tensor([[20.0, 15, 33, 24]]))


def test_torchvision_targets_follow_with_any_number_of_boxes():
    boxes = torch.tensor([[1.0, 2, 5, 7], [0, 0, 13, 9]])
    targets = [{"boxes": boxes[:k], "masks": make_images()[0, :k], "id": k} for k in (2, 0, 1)]
    callback = GPUAugmentation(Augment(flip=1), boxes="1.boxes", masks="1.masks")
    mirrored = torch.tensor([[8.0, 2, 12, 7], [0, 0, 13, 9]])
    expected = [{"boxes": mirrored[:k], "masks": make_images()[0, :k].flip(-1), "id": k} for k in (2, 0, 1)]
    assert_close(fit(callback, (make_images(), targets))[1][1], expected)


def test_several_masks_follow_and_absent_ones_are_passed_over():
    images, module = make_images(), Recorder()
    trainer = make_trainer(GPUAugmentation(Augment(flip=1), masks=[1, 2], points=3))
    trainer.fit(module, repeat((images, images, images[:, 0], None), 1))
    assert_close(module.seen["train"][0][1:], (images.flip(-1), images[:, 0].flip(-1), None))
    trainer.predict(module, repeat((images,), 1))
    assert_close(module.seen["predict"], [(images / 255,)])


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-true", torch.bfloat16), ("16-true", torch.float16), ("64-true", torch.float64)],
)
def test_true_precision_casts_the_images_but_not_the_coordinates(precision, dtype):
    images = torch.zeros(1, 1, 3, 2501, dtype=torch.uint8)
    batch = (
        images,
        [{"boxes": torch.tensor([[1203.0, 0, 2303.25, 2]])}],
        torch.tensor([[2101.25, 1]]),
        torch.ones(1),
    )
    callback = GPUAugmentation(Augment(size=(3, 2503)), boxes="1.boxes", points=2)
    images, targets, points, label = fit(callback, batch, precision=precision)[0]
    assert images.dtype == label.dtype == dtype
    assert_close(targets[0]["boxes"], torch.tensor([[1204.0, 0, 2304.25, 2]]))
    assert_close(points, torch.tensor([[2102.25, 1]]))


def test_refuses_coordinates_that_true_precision_has_rounded():
    class Renaming(Recorder):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return {"image": batch[0], "points": batch[1]}

    trainer = make_trainer(GPUAugmentation(Augment(), key="image", points="points"), precision="bf16-true")
    with pytest.raises(TypeError, match=r"rounded these points to torch\.bfloat16"):
        trainer.fit(Renaming(), repeat((make_images(), torch.ones(3, 2))))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_everything_follows_without_a_host_sync():
    module = SyncWatcher("error")
    try:
        trainer = make_trainer(make_following(), accelerator="cuda", precision="16-mixed")
        trainer.fit(module, repeat(make_marked(), 3))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all_differ([seen["image"] for seen in module.seen["train"]])
    for seen in module.seen["train"]:
        assert all(value.is_cuda for value in seen.values())
        assert_followed(seen)


ROTATED = tv_tensors.BoundingBoxes(torch.ones(3, 5), format="XYWHR", canvas_size=(HEIGHT, WIDTH))


@pytest.mark.parametrize(
    ("keys", "batch", "message"),
    [
        ({}, {"image": make_images()}, r"key=0\).*keys \['image'\]. Set key"),
        ({}, (["a.jpg"], 1), "found a list of str, not images"),
        ({"key": 1}, (make_images(), torch.arange(3)), r"key=1\).*\[N, ?C, ?H, ?W\]"),
        ({}, (make_images().long(),), r"key=0\).*int64"),
        ({"boxes": 2}, (make_images(), 1), r"boxes=2\).*2 entries"),
        ({"boxes": 1}, make_images(), r"boxes=1\).*Tensor"),
        ({"boxes": 1}, (make_images(), [{"boxes": 1}] * 3), r"boxes=1\).*found a dict"),
        ({"boxes": 1}, (make_images(), torch.ones(3, 2, 3)), r"boxes=1\).*4"),
        ({"boxes": 1}, (make_images(), ROTATED), "XYWHR.*corners as points"),
        ({"points": 1}, (make_images(), [torch.ones(1, 2)] * 2), r"points=1\).*3"),
        ({"masks": 1}, (make_images(), torch.ones(3, WIDTH, HEIGHT)), r"masks=1\).*13"),
    ],
)
def test_a_wrong_batch_names_the_argument(keys, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(GPUAugmentation(make_augment(), **keys), batch)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"augment": torch.nn.Identity()}, "must be a fulgurite.Augment"),
        ({"augment": Augment(), "stages": ["fit"]}, "'fit', but the stages are 'train'"),
        ({"augment": Augment(), "masks": 0}, "0 is named twice"),
        ({"augment": Augment(), "labels": "0"}, "0 is named twice"),
        ({"augment": Augment(cutmix=1)}, "labels=1, num_classes"),
        ({"augment": Augment(policy="rand"), "boxes": 1}, "boxes cannot follow policy"),
        ({"augment": Augment(), "num_classes": 0}, "num_classes"),
    ],
)
def test_wrong_settings_are_refused_at_once(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GPUAugmentation(**settings)


@pytest.mark.parametrize(
    ("call", "step"), [("fit", "training_step"), ("fit", "validation_step"), ("predict", "predict_step")]
)
def test_refuses_a_step_that_fetches_its_own_batches(call, step):
    module = type("Fetching", (Recorder,), {step: lambda self, dataloader_iter: None})()
    with pytest.raises(ValueError, match=rf"{step}\(dataloader_iter\)"):
        getattr(make_trainer(GPUAugmentation(Augment())), call)(module, repeat(make_images()))
