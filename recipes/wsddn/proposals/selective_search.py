"""Make proposals with OpenCV's selective search, on all cores.

The workers are threads: OpenCV and Pillow release the interpreter's lock, and threads start at once, are
safe after CUDA has started, and do not outlive a killed run.
"""

import logging
import random
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from ...data.images.decode import UnreadableImageError, decode_upright
from ...data.loading.parallel import count_workers
from ...errors import UserError
from ..photos import Photo
from .store import Store

log = logging.getLogger(__name__)

_SEGMENT_SCALE = 80  # OpenCV's k. Its default of 150 merges small objects away at these sizes.


def search_all(
    photos: Sequence[Photo], settings: Mapping[str, Any], workers: int | None
) -> tuple[list[np.ndarray], dict[int, str]]:
    """Take each photo's boxes from the store, or search it and store them.

    Returns:
        int32 ``[R, 4]`` a photo, and by index, why those that got no boxes are unreadable.
    """
    max_side, workers = settings["max_side"], count_workers(workers)
    store = Store(max_side)
    found = [np.zeros((0, 4), np.int32)] * len(photos)
    unreadable: dict[int, str] = {}

    def fetch(index: int, search: bool = True) -> bool:
        """Whether the photo is done with."""
        try:
            place = store.place(photos[index])
            if (boxes := store.read(place)) is None:
                if not search:
                    return False
                store.write(place, boxes := search_photo(photos[index], max_side))
            found[index] = boxes
        except (OSError, UnreadableImageError) as error:
            unreadable[index] = getattr(error, "strerror", None) or str(error)
        return True

    waiting = [index for index in range(len(photos)) if not fetch(index, search=False)]
    done = len(photos) - len(waiting)
    if not waiting:
        log.info("Proposals: selective search, kept from an earlier run in %s.", store.folder)
        return found, unreadable
    _segmentation()
    threads = min(len(waiting), max(1, workers))
    log.info(
        "Proposals: selective search on %s photos%s. They are kept in %s, so a stopped run continues.",
        f"{len(waiting):,}",
        f" ({done:,} more are done)" if done else "",
        store.folder,
    )
    # Processes that run at once go in different orders, and so find each other's results in the store.
    random.SystemRandom().shuffle(waiting)
    progress = tqdm(
        total=len(photos), initial=done, desc="Proposing", unit="photo", smoothing=0.02, delay=0.5
    )
    # Decoding changes the warning filters, which threads restore out of turn.
    with warnings.catch_warnings(), progress:
        pool = ThreadPoolExecutor(threads)
        try:
            for _ in pool.map(fetch, waiting):
                progress.update()
        finally:
            pool.shutdown(cancel_futures=True)
    return found, unreadable


def search_photo(photo: Photo, max_side: int) -> np.ndarray:
    """Search a copy no longer than ``max_side``.

    Returns:
        Sorted x1, y1, x2, y2 in the pixels of the full-size photo, int32 ``[R, 4]``.
    """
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
