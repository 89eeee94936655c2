import pickle

import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from fulgurite.data import ImageFileDataset, collate_files
from fulgurite.data.images import files

from .samples import JPEG


def write(root, *names, data=JPEG):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return [root / name for name in names]


def targets(dataset, batch_size):
    return [torch.as_tensor(y).tolist() for _, y in DataLoader(dataset, batch_size, collate_fn=collate_files)]


def test_class_folders_are_numbered_as_torchvision_numbers_them(tmp_path):
    write(tmp_path, "10/a.jpg", "9/b.JPG", "9/deep/c.jpeg", "Zoë/ü.jpg", "ant/d.jpg")
    theirs = ImageFolder(tmp_path)
    write(
        tmp_path,
        "9/._b.jpg",
        "9/b.cr2",
        "9/Thumbs.db",
        "9/a.txt",
        ".git/a.jpg",
        "__MACOSX/a.jpg",
        "cover.jpg",
    )
    (tmp_path / "9/loop").symlink_to(tmp_path)
    ours = pickle.loads(pickle.dumps(ImageFileDataset(tmp_path)))
    assert (
        ours.classes == theirs.classes and list(zip(ours.paths, ours.targets, strict=True)) == theirs.samples
    )
    assert ours[-1] == (JPEG, 3) and len(list(ours)) == 5


def test_a_validation_set_takes_the_training_sets_classes(tmp_path):
    write(tmp_path, "dog/a.jpg", "notes/a.txt")
    assert targets(ImageFileDataset(tmp_path, classes=["cat", "dog"]), 1) == [[1]]


def test_a_flat_folders_targets_are_the_paths(tmp_path):
    paths = [str(path) for path in write(tmp_path, "a.jpg", "b.jpg")]
    write(tmp_path, "labels/a.txt")
    dataset = ImageFileDataset(str(tmp_path))
    assert dataset.classes == [] and dataset.targets == paths == collate_files(list(dataset))[1]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["a.txt"], {}, "no images in"),
        (["train/cat/a.jpg", "val/cat/a.jpg"], {}, "splits, not classes"),
        (["cat/a.jpg", "dog/a.txt"], {}, "dog has no images"),
        (["cat/a.jpg", "dog/a.jpg"], {"classes": ["cat"]}, "dog is not in classes"),
        (["a.jpg", "b.jpg", "thumbs/a.jpg"], {}, "beside its folders"),
        (["a.jpg"], {"classes": ["cat"]}, "no class folders"),
        (["a.jpg"], {"targets": [0]}, "list of paths"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(tmp_path, names, options, message):
    write(tmp_path, *names)
    with pytest.raises(ValueError, match=message):
        ImageFileDataset(tmp_path, **options)


def test_paths_need_as_many_targets():
    with pytest.raises(ValueError, match="2 paths but 1 targets"):
        ImageFileDataset(["a.jpg", "b.jpg"], [0])
    with pytest.raises(ValueError, match="is empty"):
        ImageFileDataset([])


def test_missing_and_oversized_files_are_named_and_skipped(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", len(JPEG))
    paths = [tmp_path / "gone.jpg", *write(tmp_path, "a.jpg"), *write(tmp_path, "big.jpg", data=JPEG * 2)]
    assert targets(ImageFileDataset(iter(paths), torch.arange(3)), 3) == [[1]]
    assert "gone.jpg: No such file" in caplog.text and "big.jpg: it is larger than" in caplog.text


def test_the_next_readable_item_stands_in_for_an_unreadable_batch(tmp_path, caplog):
    paths = [*write(tmp_path, "a.jpg", "b.jpg", data=b"?"), *write(tmp_path, "c.jpg", "d.jpg")]
    assert targets(Subset(ImageFileDataset(paths, range(4)), [0, 3]), 1) == [[2], [3]]
    assert len(caplog.messages) == 2
    with pytest.raises(ValueError, match=r"(?s)No file of a batch.*a\.jpg"):
        targets(ImageFileDataset(paths[:2]), 1)
