import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from fulgurite.data import RecordIODataset

from ..recipes.data.sources.recordio.reference import im2rec, insightface, pgm, write

LABELS = [1, 1, 1, 4, 4, 9]


def pixels(key):
    return np.random.default_rng(key).integers(0, 256, (5, 7, 3), np.uint8)


def png(key):
    Image.fromarray(pixels(key)).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


@pytest.fixture
def rec(tmp_path):
    return write(tmp_path / "train.rec", im2rec(LABELS, png))


@pytest.mark.parametrize("has_idx", [True, False])
@pytest.mark.parametrize(("layout", "first_key"), [(im2rec, 0), (insightface, 1)])
def test_items_are_rgb_tensors_with_the_files_own_labels(tmp_path, layout, first_key, has_idx):
    rec = write(tmp_path / "train.rec", layout(LABELS, png))
    if not has_idx:
        rec.with_suffix(".idx").unlink()
    dataset = RecordIODataset(str(rec))
    images, labels = zip(*dataset, strict=True)
    assert list(labels) == dataset.targets.tolist() == LABELS
    assert (len(dataset), dataset.num_classes, dataset[-1][1]) == (6, 10, 9)
    for key, image in enumerate(images, first_key):
        torch.testing.assert_close(image, torch.from_numpy(pixels(key)).permute(2, 0, 1))


def test_a_transform_written_for_mxnets_arrays_works(rec):
    steps = [transforms.ToPILImage(), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
    image, _ = RecordIODataset(rec, transforms.Compose(steps))[2]
    torch.testing.assert_close(image, torch.from_numpy(pixels(2)).permute(2, 0, 1) / 127.5 - 1)


def test_workers_and_copies_read_what_the_main_process_does(rec):
    dataset = RecordIODataset(rec)
    expected = list(DataLoader(dataset, batch_size=2))  # opens the file before any worker starts
    assert expected[0][1].dtype == torch.int64
    torch.testing.assert_close(
        list(DataLoader(dataset, 2, num_workers=2, multiprocessing_context="fork")), expected
    )
    for dumps in (pickle.dumps, ForkingPickler.dumps):  # the second is how a spawned worker gets it
        torch.testing.assert_close(list(DataLoader(pickle.loads(dumps(dataset)), 2)), expected)


@pytest.mark.parametrize("names", [["a.REC"], ["TRAIN.rec", "b_train.rec"], ["b_train.rec", "b_val.rec"]])
def test_a_folder_gives_its_training_file(tmp_path, names):
    for name in names:
        write(tmp_path / name, im2rec([0]))
    dataset = RecordIODataset(tmp_path)
    assert dataset.path.name == names[0] and dataset[0][0].shape == (3, 1, 4)


def test_a_missing_ambiguous_or_truncated_file_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "a.rec", tmp_path / "absent/a.rec"):
        with pytest.raises(FileNotFoundError, match=tmp_path.name):
            RecordIODataset(path)
    rec, _ = (write(tmp_path / name, im2rec(LABELS)) for name in ("a.rec", "b.rec"))
    with pytest.raises(ValueError, match=r"several .*a\.rec, b\.rec"):
        RecordIODataset(tmp_path)
    rec.write_bytes(rec.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"a\.rec is truncated"):
        RecordIODataset(rec)


@pytest.mark.parametrize(
    ("label", "image", "reason"),
    [(0, b"text", "holds no image"), (0, png(0)[:-60], "truncated"), (2.5, pgm(0), "its label, 2.5")],
    ids=["text", "cut", "label"],
)
def test_a_bad_record_is_named_when_it_is_read(tmp_path, label, image, reason):
    dataset = RecordIODataset(write(tmp_path / "a.rec", [*im2rec([0]), (7, label, image)]))
    assert dataset[0][1] == 0
    with pytest.raises(ValueError, match=rf"a\.rec, record 7 \(item 1\) cannot be read: .*{reason}"):
        dataset[1]
