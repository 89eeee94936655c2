"""Make proposals with OpenCV's selective search, on all cores."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from fulgurite.data.images.decode import decode_upright

from ...data.loading.parallel import map_images
from ...errors import UserError
from ..photos import Photo
from .cache import Cached, Keep, Made

_MAX_SIDE = 320
_SEGMENT_SCALE = 80  # OpenCV's k. Its default of 150 merges small objects away at these sizes.


class SelectiveSearch:
    """Searches copies no longer than ``max_side``, in so many threads."""

    name = "selective search"

    def __init__(self, max_side: int | None, workers: int) -> None:
        self._max_side, self._workers = max_side or _MAX_SIDE, workers
        self.settings = str(self._max_side)

    def prepare(self) -> None:
        _segmentation()

    def propose(self, photos: Sequence[Photo], cached: Cached, keep: Keep) -> Generator[Made]:
        def search(photo: Photo) -> np.ndarray:
            if (boxes := cached(photo)) is None:
                keep(photo, boxes := search_photo(photo, self._max_side))
            return boxes

        return map_images(search, photos, self._workers, "Proposing", threads=True)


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
