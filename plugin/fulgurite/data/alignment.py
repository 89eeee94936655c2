"""Face alignment: warps five landmarks onto the ArcFace template, as insightface's ``norm_crop`` does.

The points are the eyes, the nose's tip and the mouth's corners, each pair left first as the image shows it.
As complex numbers, a similarity transform without reflection is ``a·z + b``, and its fit a linear regression.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

AnyImage = Tensor | np.ndarray | Image.Image

ARCFACE_TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]],
    np.float32,
)
LANDMARK_ORDER = "left eye, right eye, nose, left and right mouth corner, as the picture shows them"

# Other orders that tools write: where x1 y1 … x5 y5 then stand among the ten numbers.
_WRONG_ORDERS = {
    "have left and right, or x and y, swapped": (2, 3, 0, 1, 4, 5, 8, 9, 6, 7),
    "have the eyes swapped": (2, 3, 0, 1, 4, 5, 6, 7, 8, 9),
    "have the mouth's corners swapped": (0, 1, 2, 3, 4, 5, 8, 9, 6, 7),
    "are in the order x1 … x5 y1 … y5": (0, 5, 1, 6, 2, 7, 3, 8, 4, 9),
    "are in the order y1 … y5 x1 … x5": (5, 0, 6, 1, 7, 2, 8, 3, 9, 4),
    "start with the nose": (2, 3, 4, 5, 0, 1, 6, 7, 8, 9),
    "end with the nose": (0, 1, 2, 3, 8, 9, 4, 5, 6, 7),
}
_PERMUTATIONS = np.array([range(10), *_WRONG_ORDERS.values()])
# By template_fit(), a frontal face scores above 0.9, a full profile about 0.5, and a mirrored face 0.05.
_MIN_FIT, GOOD_FIT = 0.3, 0.75
_OVERHANG = 0.1  # of the image's side: detectors also place the points of a face that the edge cuts
_MAX_SIDE = 32766  # OpenCV 4 warps with 16-bit coordinates
_CHANNELS = (1, 3, 4)


def align_faces(
    images: AnyImage | Sequence[AnyImage], landmarks: Any, size: int | tuple[int, int] = 112
) -> Tensor:
    """Crop and align faces to insightface's template: bilinear, and black where a crop leaves its image.

    The warp is OpenCV's, on the CPU, and has no gradient.

    Args:
        images: A batch, a list of images of any sizes, or one image. Tensors are ``[C, H, W]`` and arrays
            ``[H, W, C]`` or ``[H, W]``, uint8 or floating point. PIL images are read as RGB.
        landmarks: x, y in pixels, ``[N, 5, 2]``: the eyes, the nose's tip and the mouth's corners, each pair
            left first as the image shows it. One image takes any number of faces, or one as ``[5, 2]``.
        size: The crops' side, or ``(H, W)``.

    Returns:
        ``[N, C, H, W]`` with the images' dtype, range and device; ``[C, H, W]`` for landmarks ``[5, 2]``.

    Raises:
        ValueError: Some landmarks are not those of a face in their image. The message says which, and why.
    """
    sides = np.asarray(size)
    if sides.shape not in ((), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ValueError(f"size must be a side or (H, W), in whole pixels, but is {size!r}.")
    height, width = np.broadcast_to(sides, 2).tolist()
    points = _as_points(landmarks)
    faces = points.reshape(-1, 5, 2)
    is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    batch: Any = images if is_batch else [images]
    if is_batch and len(batch) != len(faces):
        raise ValueError(f"There are {len(batch)} images, but landmarks for {len(faces)} faces.")

    tensors = [_as_hwc(image) for image in batch]
    if len(kinds := {(image.shape[2], image.dtype, image.device) for image in tensors}) > 1:
        raise ValueError(f"images must agree in channels, dtype and device, but have {kinds}.")
    channels, dtype, device = kinds.pop() if kinds else (3, torch.uint8, torch.device("cpu"))
    arrays = [(image if dtype == torch.uint8 else image.float()).numpy(force=True) for image in tensors]
    crops = torch.empty(len(faces), channels, height, width, dtype=dtype)
    for index, face in enumerate(faces):
        try:
            if problem := landmark_problem(face):
                raise ValueError(f"its landmarks {problem}")
            crop = align_face(arrays[index if is_batch else 0], face, (height, width))
        except ValueError as error:
            raise ValueError(
                f"Cannot align face {index} in its image: {error}. Give x, y of the {LANDMARK_ORDER}."
            ) from None
        crops[index] = torch.from_numpy(np.atleast_3d(crop)).permute(2, 0, 1)
    return (crops if is_batch or points.ndim == 3 else crops[0]).to(device)


def _as_points(landmarks: Any) -> np.ndarray:
    rows = [row.tolist() if isinstance(row, Tensor) else row for row in landmarks]
    points = np.array(rows, np.float64) if rows else np.empty((0, 5, 2))
    if points.shape[-2:] != (5, 2) or points.ndim > 3:
        raise ValueError(f"landmarks must have the shape [N, 5, 2] or [5, 2], but have {list(points.shape)}.")
    return points


def _as_hwc(image: AnyImage) -> Tensor:
    """Where both ends could be the channels, a tensor's come first and an array's last."""
    if isinstance(image, Image.Image):
        image = np.array(image.convert("RGB"))
    if not isinstance(image, Tensor | np.ndarray):
        raise TypeError(f"An image must be a tensor, an array or a PIL image, not a {type(image).__name__}.")
    pixels = image if isinstance(image, Tensor) else torch.from_numpy(np.require(image, None, ["C", "W"]))
    could_be_chw = pixels.ndim == 3 and len(pixels) in _CHANNELS
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif could_be_chw and (isinstance(image, Tensor) or pixels.shape[2] not in _CHANNELS):
        pixels = pixels.permute(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.numel():
        raise ValueError(f"An image must have 1, 3 or 4 channels, but one has the shape {list(image.shape)}.")
    if pixels.dtype != torch.uint8 and not pixels.is_floating_point():
        raise TypeError(f"An image must be uint8 or floating point, but one is {image.dtype}.")
    return pixels


def align_face(image: np.ndarray, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """``warp_to_template``, with a ``ValueError`` if ``points`` are not in the image."""
    height, width = image.shape[:2]
    if max(height, width) > _MAX_SIDE:
        raise ValueError(f"a side of over {_MAX_SIDE:,} pixels cannot be aligned")
    from_middle = (points + 0.5) / (width, height) - 0.5
    if abs(from_middle).max() > 0.5 + _OVERHANG or abs(from_middle.mean(0)).max() > 0.5:
        raise ValueError(f"its landmarks lie outside it, at {width} pixels wide and {height} high")
    return warp_to_template(image, points, size)


def warp_to_template(image: np.ndarray, points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Crop ``size`` = (H, W) from ``image`` ``[H, W, C]``. The first pixel's centre is at 0, 0."""
    import cv2  # only now, since Augment imports this package

    return cv2.warpAffine(image, estimate_similarity(points, arcface_template(size)), size[::-1])


def arcface_template(size: tuple[int, int]) -> np.ndarray:
    """Where the five points belong in a crop of ``size`` = (H, W): x, y as ``[5, 2]``.

    insightface defines 112×96, and squares of a multiple of 112 or of 128. Any other crop shows as large
    a copy of the 112×96 one as fits, in its middle, which is also what all but the last of those do.
    """
    height, width = size
    if height == width and height % 128 == 0 and height % 112:
        return (ARCFACE_TEMPLATE + np.array([8, 0])) * (height / 128)
    scale = min(height / 112, width / 96)
    return (ARCFACE_TEMPLATE.astype(np.float64) - 56) * scale + (width / 2, height / 2)


def estimate_similarity(points: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The similarity transform ``[2, 3]`` that takes ``points`` nearest to ``target``, both ``[5, 2]``."""
    source, goal = _complex(points), _complex(target)
    centred = source - source.mean()
    a = np.vdot(centred, goal) / np.vdot(centred, centred)
    b = goal.mean() - a * source.mean()
    return np.array([[a.real, -a.imag, b.real], [a.imag, a.real, b.imag]])


def template_fit(points: np.ndarray) -> np.ndarray:
    """The share of the template's variance that the fit of ``points`` ``[..., 5, 2]`` explains, or 0."""
    with np.errstate(all="ignore"):
        source, goal = (z - z.mean(-1, keepdims=True) for z in map(_complex, (points, ARCFACE_TEMPLATE)))
        share = abs(source.conj() @ goal) ** 2 / ((abs(source) ** 2).sum(-1) * (abs(goal) ** 2).sum())
    return np.where(share > 0, share, 0)


def landmark_problem(points: np.ndarray) -> str | None:
    """What keeps ``points`` ``[5, 2]`` from being a face, as words that follow "the landmarks"."""
    if not np.isfinite(points).all():
        return "are missing, or not all finite numbers"
    if (points == points[0]).all():
        return "are all one point"
    if abs(points).max() <= 2:
        return "are shares of the image's size, not pixels"
    scores = template_fit(points.reshape(10)[_PERMUTATIONS].reshape(-1, 5, 2))
    unexplained = 1 - scores
    if scores.max() > GOOD_FIT and unexplained[0] > max(3 * unexplained.min(), 0.1):
        return list(_WRONG_ORDERS)[scores.argmax() - 1]
    long, short = np.linalg.svd(points - points.mean(0), compute_uv=False)
    if short <= 0.02 * long:
        return "lie on one line"
    if scores[0] < _MIN_FIT:
        return "do not have the shape of a face"
    return None


def _complex(points: np.ndarray) -> np.ndarray:
    return points @ np.array([1, 1j])
