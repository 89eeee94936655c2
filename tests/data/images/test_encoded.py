import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device

from fulgurite.data import EncodedImages
from fulgurite.data.images import chunks, nvjpeg
from fulgurite.data.images.screening import screen_image

from .samples import JPEG, MIXED, assert_as_pillow, by_pillow


@pytest.mark.parametrize("for_gpu", [False, True])
def test_the_cpu_gives_pillows_pixels(for_gpu):
    batch = EncodedImages(screen_image(file, for_gpu=for_gpu) for file in MIXED).to("cpu")
    assert len(batch) == len(MIXED) and batch.device.type == "cpu" and batch.sizes.dtype == np.int64
    assert batch.sizes.tolist() == [list(by_pillow(file).shape[1:]) for file in MIXED]
    assert_as_pillow(batch.decode(), MIXED)
    assert_as_pillow(pickle.loads(pickle.dumps(batch)).decode(), MIXED)


def test_files_come_in_any_form_and_lightning_moves_the_batch():
    array = np.frombuffer(JPEG, np.uint8)
    batch = EncodedImages.of([JPEG, bytearray(JPEG), memoryview(JPEG), array, torch.tensor(array)])
    assert_as_pillow(move_data_to_device({"image": batch}, "cpu")["image"].decode(), [JPEG] * 5)
    assert EncodedImages.of([]).to("cpu").decode() == [] and EncodedImages.of([]).sizes.shape == (0, 2)


def test_a_wrong_file_is_refused_by_its_index():
    with pytest.raises(ValueError, match=r"Image 1 cannot be read.*truncated"):
        EncodedImages.of([JPEG, JPEG[:-30]])
    with pytest.raises(TypeError, match=r"read_bytes.*is a str"):
        EncodedImages.of(["a.jpg"])


def test_the_buffer_and_the_chunks_are_bounded(monkeypatch):
    size = by_pillow(JPEG).numel()
    monkeypatch.setattr(chunks, "MAX_PIXEL_BYTES", 2 * size)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3 * size)
    batch = EncodedImages(screen_image(JPEG, for_gpu=False) for _ in range(7)).to("cpu")
    assert f"{2 * size + 5 * len(JPEG):,} bytes" in repr(batch)
    assert [len(chunk) for chunk in batch.chunks()] == [3, 3, 1]
    assert_as_pillow(batch.decode(), [JPEG] * 7)


def test_without_the_library_a_gpus_user_is_told_once(monkeypatch, caplog):
    monkeypatch.setattr(nvjpeg, "has_gpu", lambda: True)
    monkeypatch.setattr(nvjpeg, "library", lambda: None)
    nvjpeg.warn_if_missing.cache_clear()
    for _ in range(2):
        assert f"{by_pillow(JPEG).numel():,} bytes" in repr(EncodedImages.of([JPEG]))
    assert caplog.text.count("pip install") == 1


@pytest.mark.slow
def test_opencv_is_not_imported():
    code = "import sys; from fulgurite import Augment, data; sys.exit('cv2' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
