"""Photos that a GPU decodes, against those that the workers do. Without a GPU, Pillow plays nvJPEG."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

from fulgurite.data.images import chunks
from fulgurite.recipes import Detector, UserError
from fulgurite.recipes.cli import main
from fulgurite.recipes.wsddn import decoding
from fulgurite.recipes.wsddn.batches import BatchRequest, PhotoReader, View
from fulgurite.recipes.wsddn.photos import Photo

from ...data.images.conftest import _new_pools, decoder, library  # noqa: F401
from ...data.images.samples import DAMAGED, PLAIN, UNUSUAL, photo, saved
from ...support import needs_gpu
from ..inference.detectors import save_detector
from .test_recipe import BOTH_STAGES, _without_sheets, assert_same_weights, train, write_voc  # noqa: F401

# ruff: noqa: F811 (fixtures)
CPU = torch.device("cpu")


def read(folder, files, sizes, device, workers=0):
    """The files' batch for ``device``, and the one that the workers alone make."""
    photos = [Photo(folder / f"{index}.jpg", "", index, (1, 1), (0,)) for index in range(len(files))]
    for each, file in zip(photos, files, strict=True):
        if file is not None:
            each.path.write_bytes(file)
    rounds = [[View(each.path, size, False) for each in photos] for size in sizes]
    requests = [BatchRequest(list(range(len(files))), rounds)]
    reader = PhotoReader(photos, None, 1, workers=workers, device=device)
    *_, batch = reader.read(requests * max(1, 2 * workers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "max_jpeg_bytes", lambda _: 0)
        (wanted,) = replace(reader, device=CPU).read(requests)
    assert wanted.jpegs is None
    return batch, wanted


def assert_same_pixels(batch, wanted, device, mean):
    found, wanted = batch.to(device).images(), wanted.images()
    assert found.keys() == wanted.keys()
    for key, image in found.items():
        assert (image.device, image.dtype, image.stride(1)) == (device, torch.uint8, 1)
        assert (image.cpu().float() - wanted[key]).abs().mean() < mean, key


def with_exif(image, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return saved(image, exif=exif)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_any_file_gives_the_workers_pixels_or_their_reason(workers, decoder, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 30_000)
    files = [*UNUSUAL.values(), None, *PLAIN.values(), *DAMAGED.values()]
    batch, wanted = read(tmp_path, files, [(36, 44), (72, 60)], decoder, workers)
    assert len(batch.jpegs.files) == len(PLAIN)
    assert batch.failures == wanted.failures and len(batch.failures) == len(DAMAGED) + 1
    assert_same_pixels(batch, wanted, decoder, 0.3)


@pytest.mark.parametrize("size", [(120, 150), (60, 70), (28, 36)])
def test_a_large_jpeg_is_shrunk_as_pillow_drafts_it(size, decoder, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BAND", 128)
    files = [saved(photo(257, 331)), with_exif(photo(336, 264), 6), with_exif(photo(257, 331), 3)]
    batch, wanted = read(tmp_path, files, [size], decoder)
    assert len(batch.jpegs.files) == 2
    assert_same_pixels(batch, wanted, decoder, 0.7)


def test_the_workers_keep_the_files_that_a_gpu_would_be_slow_with(library, tmp_path, monkeypatch):
    files = [saved(photo()), saved(photo()) + bytes(2**19), saved(photo()) + bytes(2**23)]
    files.append(saved(photo(16, 4000)))
    assert len(read(tmp_path, files, [(32, 32)], CPU)[0].jpegs.files) == 2
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    assert len(read(tmp_path, files, [(32, 32)], CPU)[0].jpegs.files) == 1


def test_a_run_on_the_cpu_leaves_all_to_the_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding.nvjpeg, "is_available", lambda: True)
    assert read(tmp_path, [saved(photo())], [(32, 32)], CPU)[0].jpegs is None


@needs_gpu
def test_photos_of_24_megapixels_take_bounded_memory_and_no_sync(tmp_path):
    device, file = torch.device("cuda", 0), saved(photo(4000, 6000), quality=20)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    batch, wanted = read(tmp_path, [file] * 32, [(504, 756)], device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = batch.to(device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(batch.jpegs.files) == 32 and torch.cuda.max_memory_allocated() - before < 2 * 2**30
    assert_same_pixels(moved, wanted, device, 0.7)


def test_the_detector_mixes_jpegs_with_other_images(decoder, tmp_path, monkeypatch):
    detect = Detector.load(save_detector(tmp_path / "a.ckpt"), device=decoder)
    (tmp_path / "a.jpg").write_bytes(with_exif(photo(48, 72, seed=1), 6))
    images = [photo(seed=2), tmp_path / "a.jpg", UNUSUAL["cmyk"], saved(photo(33, 21, seed=3))]
    seen, resized = [], decoding.Jpegs.resized
    monkeypatch.setattr(decoding.Jpegs, "resized", lambda own: seen.append(len(own.files)) or resized(own))
    monkeypatch.setattr(
        type(detect._predictor.stage), "detect_in", lambda _, *given: seen.append(given) or []
    )
    detect(images)
    with pytest.raises(UserError, match=r"index 1: .*truncated"):
        detect([images[1], DAMAGED["truncated"]])
    monkeypatch.setattr("fulgurite.recipes.wsddn.detector.max_jpeg_bytes", lambda _: 0)
    detect(images)
    count, (pixels, sizes), (wanted, wanted_sizes) = seen
    assert count == 2 and sizes == wanted_sizes == ((40, 56), (72, 48), (40, 56), (33, 21))
    assert (pixels.float() - wanted).abs().mean((1, 2, 3)).max() < 0.3


@pytest.mark.slow
def test_both_stages_resume_exactly_with_no_jpeg_decoded_in_a_worker(library, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "decode_upright", None)
    voc, settings = write_voc(tmp_path / "voc"), (*BOTH_STAGES, "augment=adaface", "schedule=constant")
    train(voc, tmp_path / "whole", *settings)
    train(voc, tmp_path / "parted", *settings, "trainer.max_steps=2")
    assert main(["train", f"resume={tmp_path / 'parted'}", "trainer.max_steps=-1"]) == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "parted")
