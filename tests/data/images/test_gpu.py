"""Decoding on a GPU. Without one, a stand-in plays nvJPEG."""

import multiprocessing
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from fulgurite import Augment
from fulgurite.callbacks.graph_capture import _capture_stream, _capturing
from fulgurite.data import EncodedImages, collate_files
from fulgurite.data.images import ahead, chunks, gpu, nvjpeg
from fulgurite.data.images.screening import ScreenedImage, screen_image

from ...support import needs_gpu
from .samples import JPEG, MIXED, PLAIN, UNUSUAL, assert_as_pillow, by_pillow, photo, saved

NEAR = 0.1  # grey levels on average: CUDA's kernels round a few values otherwise than libjpeg
SIZE = by_pillow(JPEG).numel()


def started(batch):
    return [job.decoded is not None for job in batch._jobs]


@pytest.fixture
def on_gpu(decoder):
    if decoder.type != "cuda":
        pytest.skip("needs a GPU")
    return decoder


@pytest.mark.parametrize("copies", [1, 4], ids=["few", "over 50"])  # the hybrid backend has a path for each
def test_every_kind_of_file_comes_as_from_pillow(decoder, copies, caplog):
    batch = EncodedImages.of(MIXED * copies).pin_memory()
    for again in (batch, batch, pickle.loads(pickle.dumps(batch))):
        images = again.decode()
        assert again.device == images[0].device == decoder
        assert_as_pillow(images, MIXED * copies, NEAR)
    assert not caplog.text


@pytest.mark.parametrize("limit", [1, 3 * SIZE])
def test_chunks_keep_the_order(decoder, limit, monkeypatch, caplog):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", limit)
    monkeypatch.setattr(chunks, "MAX_PIXEL_BYTES", 3 * SIZE)
    parts = list(EncodedImages.of(MIXED).chunks())
    assert all(len(part) == 1 or sum(image.numel() for image in part) <= limit for part in parts)
    assert_as_pillow([image for part in parts for image in part], MIXED, NEAR)
    assert not caplog.text


def test_augment_gives_from_chunks_of_files_what_it_gives_from_pillows_pixels(decoder, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2 * SIZE)
    files = [JPEG, PLAIN["exif 6"], UNUSUAL["alpha"], PLAIN["odd"]]
    augment, batch = Augment(size=8, crop_area=(0.3, 1), flip=0.5), EncodedImages.of(files).pin_memory()
    params = augment.sample(batch)
    wanted = augment([by_pillow(file).to(decoder) for file in files], params)
    torch.testing.assert_close(augment(batch, params), wanted, atol=0.005, rtol=0)


def test_after_a_failed_call_pillow_decodes_the_chunk_and_the_gpu_the_next(decoder, caplog):
    good = [screen_image(file) for file in (JPEG, PLAIN["exif 6"])]
    slipped_through = [
        ScreenedImage("a.jpg", UNUSUAL["cmyk"], 40, 56),
        ScreenedImage("b.jpg", bytes(99), 40, 56),
    ]
    for _ in range(3):
        *images, black = EncodedImages([*good, *slipped_through]).decode()
        assert_as_pillow(images, [JPEG, PLAIN["exif 6"], UNUSUAL["cmyk"]])
        assert black.shape == (3, 40, 56) and not black.any()
    assert caplog.text.count("stands in for b.jpg") == caplog.text.count("gave status") == 1
    caplog.clear()
    gpu._warn_once.cache_clear()
    for _ in range(3):
        assert_as_pillow(EncodedImages.of([JPEG] * 4).decode(), [JPEG] * 4, NEAR)
    assert not caplog.text


def test_an_image_that_is_silently_skipped_is_noticed(decoder, monkeypatch, caplog):
    decode = nvjpeg.BatchDecoder.decode
    monkeypatch.setattr(
        nvjpeg.BatchDecoder, "decode", lambda self, *all: decode(self, *(x[:-1] for x in all[:4]), all[4])
    )
    assert_as_pillow(EncodedImages.of([JPEG] * 3).decode(), [JPEG] * 3)
    assert "left an image unwritten" in caplog.text


def test_damaged_pixels_spoil_no_other_image(decoder):
    file = saved(photo(300, 400))
    half = len(file) // 2
    damaged = [file[:half] + b"\xff\xd9", file[:half] + bytes(900) + file[half + 900 :]]
    images = EncodedImages.of([file, *damaged, file]).decode()
    assert_as_pillow(images[::3], [file] * 2, NEAR)


@pytest.mark.parametrize(
    ("has", "capability", "used"),
    [({3, 2}, (9, 0), 3), ({2}, (8, 6), 2), ({3, 2}, (12, 0), 2), (set(), (5, 0), None)],
)
def test_the_backend_suits_the_gpu(library, has, capability, used, monkeypatch, caplog):
    library.backends = has
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert_as_pillow(EncodedImages.of([JPEG]).decode(), [JPEG])
    assert (library.backend == used and not caplog.text) if used else "status 7" in caplog.text


@needs_gpu
@pytest.mark.usefixtures("_new_pools")
def test_the_engine_opens_in_a_thread_that_has_not_used_the_gpu(monkeypatch, caplog):
    if torch.cuda.get_device_capability() not in ((8, 0), (9, 0)):
        pytest.skip("needs a JPEG engine")
    monkeypatch.setattr(gpu, "backends", lambda _: (nvjpeg.HARDWARE,))
    torch.cuda.Stream(priority=-1)  # torch makes all of its streams now, and so calls nothing there
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(EncodedImages.of([JPEG]).pin_memory).result()
    assert_as_pillow(batch.decode(), [JPEG], NEAR)
    assert not caplog.text


def test_batches_are_decoded_ahead_within_the_budget(decoder, monkeypatch):
    monkeypatch.setattr(ahead, "AHEAD_BYTES", 2 * SIZE)
    batches = [EncodedImages.of([JPEG]).pin_memory() for _ in range(4)]
    assert [started(batch) for batch in batches] == [[True], [True], [False], [False]]
    assert batches[0].to(decoder) is batches[0]
    assert_as_pillow(batches.pop().decode(), [JPEG], NEAR)  # out of turn, with the budget spent
    batches.pop(0).decode()
    assert [started(batch) for batch in batches] == [[True], [True]]


def test_abandoned_batches_free_their_memory_and_their_budget(decoder, monkeypatch):
    monkeypatch.setattr(ahead, "AHEAD_BYTES", SIZE)
    batches = [EncodedImages.of([JPEG]).pin_memory() for _ in range(3)]
    pixels = weakref.ref(batches[0]._jobs[0].decoded.result())
    del batches
    assert started(EncodedImages.of([JPEG]).pin_memory()) == [True]
    deadline = time.monotonic() + 5
    while pixels() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    assert pixels() is None


def test_nothing_is_decoded_during_a_pause(decoder):
    EncodedImages.of([JPEG]).decode()
    with ahead.decoding_paused():
        batch = EncodedImages.of([JPEG]).pin_memory()
        with pytest.raises(TimeoutError):
            batch._jobs[0].decoded.result(timeout=0.03)
    assert_as_pillow(batch.decode(), [JPEG], NEAR)


@pytest.mark.filterwarnings("ignore:.*(fork|pin_memory)")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_workers_that_are_forked_in_mid_decoding_leave_jpegs_encoded(decoder):
    under_way = EncodedImages.of(MIXED).pin_memory()
    options = {"num_workers": 1, "pin_memory": decoder.type == "cuda", "multiprocessing_context": "fork"}
    (batch,) = DataLoader(list(PLAIN.values()), 99, collate_fn=collate_files, **options)
    assert (batch._packed.table["kind"] == chunks.FOR_GPU).all() and batch._packed.buffer.is_shared()
    assert decoder.type != "cuda" or started(batch) == [True]
    assert_as_pillow(batch.decode() + under_way.decode(), [*PLAIN.values(), *MIXED], NEAR)


def test_pixels_in_use_on_a_busy_stream_are_not_overwritten_and_the_stream_is_not_waited_for(on_gpu):
    files = [saved(photo(200, 300, seed)) for seed in range(8)]
    batches = [EncodedImages.of([file] * 64) for file in files] * 3
    for cycles in (10**6, 6 * 10**9):  # the first round loads kernels and fills caches, which does wait
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        torch.cuda.set_sync_debug_mode("error")
        try:
            copies = [torch.stack(batch.decode()) for batch in batches]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        is_busy = not torch.cuda.current_stream().query()
        for copy, file in zip(copies, files * 3, strict=True):
            assert (copy.float() - by_pillow(file).to(on_gpu)).abs().mean((1, 2, 3)).max() <= NEAR
    assert is_busy


def test_a_graph_is_captured_while_batches_wait(on_gpu):
    x, graph = torch.ones(4, device=on_gpu), torch.cuda.CUDAGraph()
    batches = [EncodedImages.of(MIXED * copies).pin_memory() for copies in range(1, 5)]
    with _capturing(graph, None, _capture_stream(on_gpu)):
        x += 1
        time.sleep(0.05)
    graph.replay()
    assert x.tolist() == [2] * 4
    assert_as_pillow(batches[-1].decode(), MIXED * 4, NEAR)


@needs_gpu
@pytest.mark.slow
def test_256_photos_of_24_megapixels_take_bounded_memory(caplog):
    file = saved(photo(4000, 6000), quality=30)
    wanted, count = by_pillow(file)[:, -9:].cuda(), 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for chunk in EncodedImages.of([file] * 256).pin_memory().chunks():
        assert all((image[:, -9:].float() - wanted).abs().mean() <= NEAR for image in chunk)
        count += len(chunk)
    assert count == 256 and torch.cuda.max_memory_allocated() - before < 2 * 2**30 and not caplog.text
