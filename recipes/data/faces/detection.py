"""Find every face in a photo, at any size and angle.

YuNet knows upright faces of about 10 to 300 pixels. It also fires on turned ones, but gives them upright
landmarks. So a scan of the reduced photo only proposes faces. Each is then cut from the full photo, and
turned until the detector sees it upright.
"""

import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import Image

from fulgurite.cache import UserCache
from fulgurite.data.alignment import ARCFACE_TEMPLATE
from fulgurite.data.images.decode import decode_upright

from ..images.convert import encode_image
from . import yunet

VERSION = 1  # of the cache: raise it whenever the same photo could give other faces
_SCAN_SCALE, _MIN_SCAN, _MAX_SCAN = 0.5, 128, 2048  # the finest scan's scale, and its longer side
_LARGEST_FACE = 256  # that a scan is trusted with
_PATCH, _FACE_IN_PATCH, _SURROUNDINGS = 96, 72, 136
_MIN_SCORE, _MIN_TURNED_SCORE, _SURELY_UPRIGHT = 0.7, 0.87, 0.91
_TURNS = (90, -90, 180, 45, -45, 135, -135)
_MAX_TILT, _STRIDES = 4, (2, 1.5, 1, 1)
_UPRIGHT = (ARCFACE_TEMPLATE - ARCFACE_TEMPLATE.mean(0)) @ (1, 1j)


class Face(NamedTuple):
    """A face, in pixels of the upright photo at its full size.

    Attributes:
        box: x1, y1, x2, y2, within the photo.
        points: The eyes, the nose's tip and the mouth's corners, ``[5, 2]``.
        score: The detector's confidence, up to 1.
    """

    box: np.ndarray
    points: np.ndarray
    score: float


def find_faces(file: str | Path | bytes | IO[bytes]) -> list[Face]:
    """All faces of an image file, the largest first. They are kept in the user's cache, by its content.

    Raises ``UnreadableImageError``, and ``UserError`` if there is no detector.
    """
    content = encode_image(file if isinstance(file, str | Path | bytes) else file.read())
    cache, key = _cache(), hashlib.sha256(content).hexdigest()
    name = f"{yunet.detector().checksum[:16]}/{key[:2]}/{key[2:32]}.npy"
    rows = cache.load(name)
    if not isinstance(rows, np.ndarray) or rows.shape[1:] != (15,):
        faces = detect_faces(decode_upright(file if isinstance(file, Path) else io.BytesIO(content)))
        rows = np.array([[*face.box, *face.points.flat, face.score] for face in faces]).reshape(-1, 15)
        cache.save(name, rows)
    return [Face(row[:4], row[4:14].reshape(5, 2), float(row[14])) for row in rows]


_caches: dict[Path, UserCache] = {}


def _cache() -> UserCache:
    """One for each folder, so that a full one is named once."""
    cache = UserCache(f"faces-v{VERSION}", "the faces' landmarks")
    return _caches.setdefault(cache.folder, cache)


def detect_faces(photo: Image.Image) -> list[Face]:
    """All faces of an RGB image, the largest first.

    A photo with no clear upright face is scanned turned too. Faces behind an upright one are taken as such.
    """
    faces: list[Face] = []
    doubtful: list[Face] = []  # such as the mouth of a face that lies on its side
    for quarters in (0, 1, 3, 2):
        for centre, side in _scan(photo, quarters):
            if not _is_taken(centre, side, faces):
                is_behind = faces and _is_upright(faces[0], quarters) and side < centre_and_side(faces[0])[1]
                face = _look_closely(photo, centre, side, 90 * quarters, () if is_behind else _TURNS)
                if face and not _is_taken(*centre_and_side(face), faces):
                    faces.append(face)
        if any(face.score >= _MIN_TURNED_SCORE and _is_upright(face, quarters) for face in faces):
            break
        doubtful += [face for face in faces if face.score < _MIN_TURNED_SCORE]
        faces = [face for face in faces if face.score >= _MIN_TURNED_SCORE]
    faces += [face for face in doubtful if not any(_is_inside(face, clear) for clear in faces)]
    return sorted(faces, key=lambda face: -centre_and_side(face)[1])


def centre_and_side(face: Face) -> tuple[np.ndarray, float]:
    """The middle of the box, and the side of a square of its area."""
    return (face.box[:2] + face.box[2:]) / 2, float(np.prod(face.box[2:] - face.box[:2]) ** 0.5)


def _is_upright(face: Face, quarters: int) -> bool:
    return abs((_tilt(face.points) - 90 * quarters + 180) % 360 - 180) < 45


def _is_inside(face: Face, other: Face) -> bool:
    centre = centre_and_side(face)[0]
    return bool(((other.box[:2] < centre) & (centre < other.box[2:])).all())


def _is_taken(centre: np.ndarray, side: float, faces: list[Face]) -> bool:
    """Whether one of ``faces`` is at that place."""
    if not faces:
        return False
    boxes = np.array([face.box for face in faces])
    sides = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) ** 0.5
    distances = np.hypot(*((boxes[:, :2] + boxes[:, 2:]) / 2 - centre).T)
    return bool(((distances < 0.35 * np.maximum(sides, side)) & (sides > side / 3)).any())


def _scan(photo: Image.Image, quarters: int) -> Iterator[tuple[np.ndarray, float]]:
    """The centre and longer side of what may be faces, once the photo is turned left by ``quarters``."""
    reduced, side = photo, min(max(max(photo.size) * _SCAN_SCALE, _MIN_SCAN), _MAX_SCAN)
    found = []
    while True:
        reduced = _scaled(reduced, side)
        (width, height), side = reduced.size, max(reduced.size)
        for x, y, w, h, *_, score in yunet.detector()(np.rot90(np.asarray(reduced), quarters).copy()):
            centre = np.array([x + w / 2, y + h / 2]) / ((height, width) if quarters % 2 else (width, height))
            for _ in range(quarters):
                centre = np.array([1 - centre[1], centre[0]])
            found.append((score, centre * photo.size, max(w, h) * max(photo.size) / side))
        if side <= _LARGEST_FACE:
            break
        side = max(side / 4, _MIN_SCAN)
    return ((centre, size) for _, centre, size in sorted(found, key=lambda each: -each[0]) if size >= 1)


def _scaled(image: Image.Image, side: float) -> Image.Image:
    """With a longer side of about ``side``. A whole factor is several times quicker than any other."""
    if (factor := round(max(image.size) / side)) > 1:
        return image.reduce(factor)
    width, height = (max(1, round(each * side / max(image.size))) for each in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _look_closely(
    photo: Image.Image, centre: np.ndarray, side: float, angle: float, turns: tuple[int, ...]
) -> Face | None:
    """The face at that place, if there is one. It leans by ``angle`` degrees, or by ``turns`` more."""
    factor = max(1, int(side / _FACE_IN_PATCH))
    reach = factor * max(1, round(side * _SURROUNDINGS / _FACE_IN_PATCH / 2 / factor))
    left, top = (round(each) - reach for each in centre)
    pixels = cv2.resize(_reduced_square(photo, left, top, 2 * reach, factor), (_SURROUNDINGS,) * 2)
    face = _straighten(pixels, angle)
    score = face.score if face else 0
    if score < _SURELY_UPRIGHT:
        views = [(view.score, turn) for turn in turns if (view := _view(pixels, angle + turn))]
        if views and max(views)[0] > score:
            turned = _straighten(pixels, angle + max(views)[1])
            if turned and turned.score >= max(score + 0.02, _MIN_TURNED_SCORE):
                face = turned
    if face is None or face.score < (_MIN_TURNED_SCORE if angle else _MIN_SCORE):
        return None
    scale = 2 * reach / _SURROUNDINGS
    corners = (face.box.reshape(2, 2) * scale + (left, top)).clip(0, photo.size)
    points = (face.points + 0.5) * scale - 0.5 + (left, top)
    return Face(corners.ravel(), points, face.score) if (corners[1] > corners[0]).all() else None


def _reduced_square(photo: Image.Image, left: int, top: int, side: int, factor: int) -> np.ndarray:
    """Black beyond the photo. It is reduced first, since around a huge face it is too large for Pillow."""
    x, y = (max(start, start % factor) for start in (left, top))
    right, bottom = min(left + side, photo.width), min(top + side, photo.height)
    square = Image.new("RGB", (side // factor,) * 2)
    if x < right and y < bottom:
        square.paste(photo.reduce(factor, (x, y, right, bottom)), ((x - left) // factor, (y - top) // factor))
    return np.asarray(square)


def _straighten(pixels: np.ndarray, angle: float) -> Face | None:
    """Follow the tilt that the detector reports, which falls short of a large one."""
    face = _view(pixels, angle)
    for stride in _STRIDES:
        if face is None or abs(rest := (_tilt(face.points) - angle + 180) % 360 - 180) < _MAX_TILT:
            break
        better = _view(pixels, angle := angle + stride * rest)
        if better is None or better.score < face.score - 0.02:
            break
        face = better
    return face


def _view(pixels: np.ndarray, angle: float) -> Face | None:
    """The face in the middle of ``pixels``, as seen once they are turned left by ``angle`` degrees."""
    middle = (_SURROUNDINGS - 1) / 2
    matrix: np.ndarray = cv2.getRotationMatrix2D((middle, middle), angle, 1)
    matrix[:, 2] -= (_SURROUNDINGS - _PATCH) / 2
    rows = yunet.detector()(cv2.warpAffine(pixels, matrix, (_PATCH, _PATCH)))
    centres = rows[:, :2] + rows[:, 2:4] / 2
    distances = np.hypot(*(centres - _PATCH / 2).T)
    if not len(rows) or distances.min() > _FACE_IN_PATCH / 3:
        return None
    row = rows[distances.argmin()]
    places = (np.vstack([centres[distances.argmin()], row[4:14].reshape(5, 2)]) - matrix[:, 2]) @ matrix[
        :, :2
    ]
    half = matrix[:, :2] ** 2 @ row[2:4] / 2  # width and height change places over a quarter turn
    return Face(np.concatenate([places[0] - half, places[0] + half]), places[1:], float(row[14]))


def _tilt(points: np.ndarray) -> float:
    """By how many degrees the face leans clockwise."""
    return float(np.angle(np.vdot(_UPRIGHT, points @ (1, 1j)), deg=True))
