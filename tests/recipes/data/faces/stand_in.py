"""A stand-in for both face detectors, and the photos that it finds faces in.

A face is a green square on grey, with red hair on top. Its blue says who it is. Like YuNet, the stand-in also
fires on a turned face, with a lower score and upright landmarks, and misses one that is too small or large.
"""

import cv2
import numpy as np
from PIL import Image

from fulgurite.data.alignment import ARCFACE_TEMPLATE
from fulgurite.recipes.data.faces import presence, yunet


class StandIn:
    checksum = "stand-in"

    def __init__(self):
        self.calls = 0

    def __call__(self, pixels):
        self.calls += 1
        rows = []
        for x, y, w, h in _squares(pixels[..., 1] > 150):
            if 10 <= max(w, h) <= 300:
                is_upright = pixels[y + h // 10, x + w // 4 : x + 3 * w // 4, 0].min() > 150
                points = ARCFACE_TEMPLATE / 112 * (w, h) + (x, y) - 0.5
                rows.append([x, y, w, h, *points.flat, 0.95 if is_upright else 0.8])
        return np.array(rows).reshape(-1, 15)


def _squares(mask):
    return cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:, :4].tolist()


def _cascade_share(photo, only_large):
    boxes = _squares(np.asarray(photo.convert("L")) > 140)
    return max((max(box[2:]) for box in boxes), default=0) / max(photo.size)


def install(monkeypatch, cache):
    """Use the stand-in, and the folder ``cache`` as the user's."""
    detector = StandIn()
    monkeypatch.setattr(yunet, "detector", lambda: detector)
    monkeypatch.setattr(yunet, "is_at_hand", lambda: False)
    monkeypatch.setattr(presence, "_cascade_share", _cascade_share)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return detector


def photo(*faces, size=(200, 150), grey=40):
    """Each face is its left, top, side and blue."""
    image = Image.new("RGB", size, (grey,) * 3)
    for left, top, side, blue in faces:
        image.paste((0, 255, blue), (left, top, left + side, top + side))
        image.paste((255, 255, blue), (left, top, left + side, top + side // 4))
    return image


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def blue_of(crop):
    """Who the crop shows. It has to be filled by an upright face."""
    crop = np.asarray(crop)
    height, width = crop.shape[:2]
    assert crop[1:-1, width // 4 : -width // 4, 1].mean() > 230
    assert crop[height // 8, width // 2, 0] > 200 > crop[height // 2, width // 2, 0]
    return int(crop[height // 2, width // 2, 2])
