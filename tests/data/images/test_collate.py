from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from fulgurite.data import EncodedImages, collate_files

from .samples import DAMAGED, JPEG, UNUSUAL, assert_as_pillow

FILES = [JPEG, DAMAGED["truncated"], UNUSUAL["webp"]]


def test_a_damaged_file_is_dropped_with_its_label():
    images, labels = collate_files(list(zip(FILES, [4, 5, 6], strict=True)))
    assert_as_pillow(images.to("cpu").decode(), FILES[::2])
    assert labels.tolist() == [4, 6] and labels.dtype == torch.int64


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_named_once_by_the_process_that_trains(workers, caplog):
    items = [{"id": f"{number}.jpg", "image": file} for number, file in enumerate(FILES)]
    loader = DataLoader(items, 3, num_workers=workers, collate_fn=collate_files)
    assert [batch["id"] for _ in range(2) for batch in loader] == [["0.jpg", "2.jpg"]] * 2
    (line,) = caplog.messages
    assert line.startswith("Skipping 1.jpg") and "truncated" in line


def test_the_batch_has_the_items_form():
    Item = namedtuple("Item", "tags file")
    tags = torch.tensor([0, 1], dtype=torch.uint8)
    batch = collate_files([Item(tags, JPEG)] * 3)
    assert batch.tags.shape == (3, 2) and len(batch.file) == 3
    assert isinstance(collate_files([JPEG]), EncodedImages)
    images, stacked = collate_files([(torch.tensor(list(JPEG), dtype=torch.uint8), np.ones(5))])
    assert images.sizes.tolist() == [[40, 56]] and stacked.shape == (1, 5)


@pytest.mark.parametrize("counts", [(2, 2), (0, 3)])
def test_a_detectors_targets_stay_apart(counts):
    targets = [{"boxes": torch.ones(count, 4), "labels": torch.ones(count), "id": 7} for count in counts]
    _, kept = collate_files([(JPEG, target) for target in targets])
    assert isinstance(kept, list) and all(a is b for a, b in zip(kept, targets, strict=True))
    batch = collate_files([{"image": JPEG, **target} for target in targets])
    assert isinstance(batch["labels"], list) and batch["id"].tolist() == [7, 7]


def test_what_stacking_would_spoil_stays_a_list():
    mask = tv_tensors.Mask(torch.zeros(40, 56))
    _, masks, tags, ragged = collate_files([(JPEG, mask, [1, 2], torch.ones(count)) for count in (1, 2)])
    assert masks[1] is mask and tags == [[1, 2]] * 2 and [len(x) for x in ragged] == [1, 2]


def test_a_batch_with_nothing_left(caplog, monkeypatch):
    assert collate_files([(b"", 0)]) is None and caplog.text.count("Skipping") == 1
    with pytest.raises(ValueError, match=r"(?s)No file of a batch.*truncated"):
        collate_files([(file, 0) for file in DAMAGED.values()])
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with pytest.raises(ValueError, match="No file of a batch"):
        collate_files([(b"", 0)])


def test_decoded_images_are_refused_with_the_cure():
    with pytest.raises(TypeError, match=r"holds Tensor, int.*read_bytes"):
        collate_files([(torch.zeros(3, 8, 8, dtype=torch.uint8), 1)])
