"""Lists, encoded files, mixed labels and several views."""

import io

import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision import tv_tensors

from fulgurite import Augment, GPUAugmentation, MixedLabels
from fulgurite.callbacks.batch_images import moves_pixels
from fulgurite.data import EncodedImages

from .recorder import Recorder, all_differ, fit, make_augment, make_images, make_trainer, repeat

PHOTOS = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in ((9, 13), (20, 11), (8, 8), (7, 30))]
LABELS = torch.tensor([2, 0, 1, 0])


def encode(image):
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FILES = [*map(encode, PHOTOS)]
FORMS = {
    "tuple": tuple(PHOTOS),
    "tv_tensors": [*map(tv_tensors.Image, PHOTOS)],
    "bytes": FILES,
    "byte tensors": [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in FILES],
    "encoded": EncodedImages.of(FILES),
}


@pytest.mark.parametrize("size", [None, (6, 8)])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_what_the_list_does_bare_or_under_a_key(form, size):
    callback = GPUAugmentation(make_augment(size=size, seed=1))
    (expected,) = fit(callback, PHOTOS, 1)
    assert [image.shape[1:] for image in expected] == [size or photo.shape[1:] for photo in PHOTOS]
    assert_close(fit(callback, FORMS[form], 1), [expected])
    assert_close(fit(callback, (FORMS[form], LABELS), 1), [(expected, LABELS)])


def test_images_in_records_are_put_back_in_them():
    callback = GPUAugmentation(Augment(flip=1), key="image")
    (seen,) = fit(callback, [{"image": photo, "id": 1} for photo in PHOTOS], 1)
    assert_close(seen, [{"image": photo.flip(-1) / 255, "id": 1} for photo in PHOTOS])


def test_lightning_never_walks_through_the_bytes_and_the_trainers_device_decodes():
    class Unmoving(Recorder):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            assert isinstance(batch[0], EncodedImages)
            return batch

    trainer = make_trainer(GPUAugmentation(Augment(size=5)), precision="bf16-true")
    trainer.fit(module := Unmoving(), repeat((FILES, LABELS), 1))
    images, _ = module.seen["train"][0]
    assert (images.device.type, images.dtype, images.shape) == ("cpu", torch.bfloat16, (4, 3, 5, 5))


@pytest.mark.parametrize("size", [None, 5])
def test_logged_means_are_weighed_by_the_number_of_files(size):
    class Logging(Recorder):
        def training_step(self, batch):
            self.log(self.trainer.state.stage.value, float(len(batch)), on_step=False, on_epoch=True)
            return self.weight.square()

        validation_step = training_step

    trainer, batches = make_trainer(GPUAugmentation(Augment(size=size))), [FORMS["encoded"], FILES[:1]]
    loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    trainer.fit(Logging(), loader, loader)
    assert_close(trainer.callback_metrics, dict.fromkeys(["train", "validate"], torch.tensor(17 / 5)))


@pytest.mark.parametrize("mixing", [{"mixup": 1}, {"cutmix": 1}])
def test_labels_are_mixed_as_their_images_in_training_alone(mixing):
    images = torch.eye(3)[LABELS][..., None, None].expand(-1, -1, 9, 13)  # a class is a colour
    for label_pairs in (False, True):
        callback = GPUAugmentation(Augment(**mixing), labels=1, num_classes=3, label_pairs=label_pairs)
        make_trainer(callback).fit(module := Recorder(), *[repeat((images, LABELS), 1)] * 2)
        mixed, labels = module.seen["train"][0]
        assert isinstance(labels, MixedLabels) == label_pairs
        if label_pairs:
            labels = torch.eye(3)[labels.second].lerp(torch.eye(3)[labels.first], labels.weight[:, None])
        assert not torch.equal(mixed, images)
        assert_close(labels, mixed.mean((2, 3)))
        assert_close(module.seen["validate"], [(images, LABELS)])
    make_trainer(callback).predict(module, repeat((images,), 1))
    assert_close(module.seen["predict"], [(images,)])


@pytest.mark.parametrize("size", [None, 6])
def test_each_view_has_its_own_draws(size):
    ((views, labels),) = fit(GPUAugmentation(make_augment(size=size, views=3)), (FILES, LABELS), 1)
    assert [len(view) for view in views] == [4] * 3
    assert all_differ([view[0] for view in views])
    assert_close(labels, LABELS)


def test_each_view_has_its_own_mixed_labels():
    callback = GPUAugmentation(Augment(size=6, views=2, mixup=1), labels=1, num_classes=3)
    ((_, labels),) = fit(callback, (PHOTOS, LABELS), 1)
    assert [view.shape for view in labels] == [(4, 3)] * 2
    assert all_differ(labels)


@pytest.mark.parametrize(
    "settings",
    [
        *[{name: 0.9} for name in ("degrees", "max_shift", "flip", "vertical_flip", "shear", "perspective")],
        *[{name: 0.9} for name in ("elastic_amplitude", "crop_fraction", "mixup", "cutmix")],
        *[{"max_zoom": (1, 2)}, {"crop_area": (0.5, 1)}, {"policy": "rand"}, {"size": 9}],
    ],
)
def test_the_settings_that_move_pixels_are_known(settings):
    assert moves_pixels(Augment(**settings), make_images())
    assert not moves_pixels(Augment(size=(9, 13), resize=True, hue=0.1, blur=1, erase=1), make_images())


@pytest.mark.parametrize(
    ("augment", "keys", "batch", "message"),
    [
        ({}, {}, ([FILES[0], b"broken"], 1), r"key=0\): Image 1 cannot be read.*collate_files"),
        ({}, {"key": "image"}, [{"image": FILES[0]}], "a file in each record.*collate_files"),
        ({}, {}, ([], 1), "a list of nothing"),
        ({"mixup": 1}, {"labels": 1}, (PHOTOS, LABELS), "Give Augment a size"),
        ({"mixup": 1, "size": 4}, {"labels": 1}, (PHOTOS, LABELS), r"labels=1\).*num_classes"),
        ({"mixup": 1, "size": 4}, {"labels": 2}, (PHOTOS, LABELS), r"labels=2\).*2 entries"),
        ({"mixup": 1, "size": 4}, {"labels": 1}, (PHOTOS, [2, 0, 1, 0]), r"labels=1\).*tensor"),
    ],
)
def test_a_wrong_batch_names_its_cure(augment, keys, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(GPUAugmentation(Augment(**augment), **keys), batch)
