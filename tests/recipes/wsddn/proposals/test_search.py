import hashlib
import sys
import types

import numpy as np
import pytest
from PIL import Image
from tqdm import tqdm

from fulgurite.recipes.wsddn.proposals import selective_search

from .samples import get, paint, photo, refusal, same

pytest.importorskip("cv2.ximgproc")


@pytest.fixture
def searched(monkeypatch):
    """The names of the photos that were searched."""
    names, real = [], selective_search.search_photo
    monkeypatch.setattr(
        selective_search, "search_photo", lambda one, side: names.append(one.name) or real(one, side)
    )
    return names


def test_boxes_come_in_the_upright_full_size_pixels(tmp_path):
    upright = paint(tmp_path, "a.png", (903, 1604))
    (exif := Image.Exif())[0x112] = 6
    Image.open(upright.path).rotate(90, expand=True).save(tmp_path / "b.jpg", exif=exif)
    for boxes in get([upright, photo("b.jpg", size=upright.size, folder=tmp_path)], max_side=96):
        assert np.abs(boxes - (802, 301, 1203, 602)).max(axis=1).min() < 40
        assert [0, 0, 1604, 903] in boxes.tolist()


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 2), (3, 5)])
def test_tiny_and_thin_photos(tmp_path, size):
    assert [0, 0, *size[::-1]] in get([paint(tmp_path, "a.png", size)])[0].tolist()


def test_the_result_is_the_same_every_time(tmp_path, monkeypatch):
    photos = [paint(tmp_path, f"{seed}.png", seed=seed) for seed in range(4)]
    first = get(photos, max_boxes=9, workers=3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    same(get(photos, max_boxes=9, workers=0), first)
    assert [len(boxes) for boxes in first] == [9] * 4


def test_only_what_changed_is_searched_again(tmp_path, cache, searched):
    photos = [paint(tmp_path, name) for name in ("a.png", "b.png")]
    first = get(photos)
    same(get(photos), first)
    assert len(searched) == 2
    paint(tmp_path, "b.png", seed=1)
    get(photos)
    get(photos[:1], max_side=40)
    assert searched[2:] == ["b.png", "a.png"]
    for file in cache.glob("fulgurite/proposals/v1/*/*.npy"):
        file.write_bytes(file.read_bytes()[:-5])
    same(get(photos[:1]), first[:1])
    assert len(searched) == 5


def test_an_interrupted_run_ends_and_continues(tmp_path, monkeypatch, searched):
    photos = [paint(tmp_path, f"{number}.png") for number in range(30)]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tqdm, "update", interrupt)
        get(photos, workers=1)
    assert 0 < len(searched) < 30
    get(photos)
    assert sorted(searched) == sorted(one.name for one in photos)


def test_unreadable_photos_are_named(tmp_path):
    photos = [paint(tmp_path, name) for name in ("cut.png", "gone.png", "good.png")]
    photos[0].path.write_bytes(photos[0].path.read_bytes()[:60])
    photos[1].path.unlink()
    found = get(photos, problems=(problems := []))
    assert [len(boxes) > 0 for boxes in found] == [False, False, True]
    assert [problem.split()[0] for problem in problems] == [str(one.path) for one in photos[:2]]


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch, caplog):
    photos = [paint(tmp_path, name) for name in ("a.png", "b.png")]
    monkeypatch.setenv("XDG_CACHE_HOME", str(photos[0].path))
    assert all(map(len, get(photos, workers=1)))
    assert caplog.text.count("XDG_CACHE_HOME") == 1


def test_opencv_without_contrib(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", types.ModuleType("cv2"))
    assert "--force-reinstall" in refusal([paint(tmp_path, "a.png")])


def test_boxes_that_release_0_1_cached_are_found(tmp_path, cache, searched):
    one = paint(tmp_path, "a.png")
    status = one.path.stat()
    key = hashlib.sha256(
        f"{one.path.resolve()}\0{status.st_size} {status.st_mtime_ns} 48".encode()
    ).hexdigest()
    (folder := cache / "fulgurite/proposals/v1" / key[:2]).mkdir(parents=True)
    np.save(folder / f"{key[2:32]}.npy", np.int32([[1, 2, 5, 7]]))
    assert get([one])[0].tolist() == [[1, 2, 5, 7]] and not searched
