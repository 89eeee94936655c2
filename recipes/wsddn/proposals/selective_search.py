"""Make proposals with OpenCV's selective search on all cores, and cache them photo by photo."""

import hashlib
import logging
import os
import random
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image

from fulgurite.cache import UserCache

from ...data.images.decode import UnreadableImageError, decode_upright
from ...data.loading.parallel import count_workers, map_images
from ...errors import UserError
from ..photos import Photo

log = logging.getLogger(__name__)

_CACHE = "proposals/v1"  # the version of the files and of the search itself
_SEGMENT_SCALE = 80  # OpenCV's k. Its default of 150 merges small objects away at these sizes.


def search_all(
    photos: Sequence[Photo], max_side: int, workers: int | None
) -> tuple[list[np.ndarray], dict[int, str]]:
    """Take each photo's boxes from the cache, or search it and cache them.

    Returns:
        int32 ``[R, 4]`` a photo, and by index, why those that got no boxes are unreadable.
    """
    cache = UserCache(_CACHE, "proposals")
    found, waiting, unreadable = [np.zeros((0, 4), np.int32)] * len(photos), {}, {}
    for index, photo in enumerate(photos):
        try:
            name = _cache_name(photo, max_side)
        except OSError as error:
            unreadable[index] = error.strerror or str(error)
            continue
        if (boxes := cache.load(name)) is None:
            waiting[index] = name
        else:
            found[index] = boxes
    if not waiting:
        log.info("Proposals: selective search, kept from an earlier run in %s.", cache.folder)
        return found, unreadable
    _segmentation()  # fails before the search is announced
    done = len(photos) - len(waiting)
    log.info(
        "Proposals: selective search on %s photos%s. They are kept in %s, so a stopped run continues.",
        *(f"{len(waiting):,}", f" ({done:,} more are done)" if done else "", cache.folder),
    )

    def search(index: int) -> np.ndarray:
        if (boxes := cache.load(waiting[index])) is None:
            cache.save(waiting[index], boxes := search_photo(photos[index], max_side))
        return boxes

    # Processes that run at once go in different orders, and so find each other's results in the cache.
    order = random.SystemRandom().sample(list(waiting), len(waiting))
    with closing(map_images(search, order, count_workers(workers), "Proposing", threads=True)) as results:
        for index, result in zip(order, results, strict=True):
            if isinstance(result, UnreadableImageError):
                unreadable[index] = str(result)
            else:
                found[index] = result
    return found, unreadable


def _cache_name(photo: Photo, max_side: int) -> str:
    """A hash of the file's path, length and time of change, and of the setting. Raises ``OSError``."""
    status = photo.path.stat()
    facts = f"\0{status.st_size} {status.st_mtime_ns} {max_side}"
    digest = hashlib.sha256(os.fsencode(photo.path.resolve()) + facts.encode()).hexdigest()
    return f"{digest[:2]}/{digest[2:32]}.npy"


def search_photo(photo: Photo, max_side: int) -> np.ndarray:
    """Search a copy no longer than ``max_side``. Gives sorted corners at full size, int32 ``[R, 4]``."""
    scale = min(1, max_side / max(photo.size))
    height, width = (max(1, round(side * scale)) for side in photo.size)
    image = decode_upright(str(photo.path), (2 * height, 2 * width))
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    search = _segmentation().createSelectiveSearchSegmentation()
    search.setBaseImage(np.ascontiguousarray(pixels[..., ::-1]))
    search.switchToSelectiveSearchFast(_SEGMENT_SCALE, _SEGMENT_SCALE)
    boxes = np.array(search.process(), dtype=np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes *= (photo.size[1] / width, photo.size[0] / height) * 2
    return np.unique(boxes.round().astype(np.int32), axis=0)  # OpenCV's order differs from call to call


def _segmentation() -> Any:
    try:
        import cv2

        module = cv2.ximgproc.segmentation
        module.createSelectiveSearchSegmentation  # noqa: B018 (an overwritten package leaves empty modules)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"OpenCV's selective search is missing ({error}).\n"
            "OpenCV's packages overwrite each other, and only the contrib ones have it. To mend that, run:\n"
            "  pip uninstall -y opencv-python opencv-python-headless opencv-contrib-python\n"
            "  pip install --force-reinstall --no-deps opencv-contrib-python-headless\n"
            "Or set data.proposals to a file of proposals."
        ) from error
    return module
