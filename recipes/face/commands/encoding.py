"""The bytes that stand for an image in a packed set."""

import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from ...data.images.alignment import decode_aligned
from ...data.images.decode import UnreadableImageError
from ...data.images.high_depth import needs_opencv
from ...data.loading.parallel import in_tasks
from ...data.sources.files import ImageFiles
from ...settings import Fit


@dataclass(frozen=True)
class Encoder:
    """Brings images to one size, in a form that any reader decodes to the same RGB pixels.

    Attributes:
        size: ``(H, W)``.
        fit: For images of another shape.
        quality: Of a new JPEG. None makes PNGs, which lose nothing.
        workers: The most processes to use.
    """

    size: tuple[int, int]
    fit: Fit
    quality: int | None
    workers: int

    def stream(
        self, files: ImageFiles, points: np.ndarray | None, indices: np.ndarray, label: str
    ) -> Iterator[bytes | str]:
        """For each of ``indices`` in turn, its bytes or why it has none. Only a few tasks are done ahead.

        Args:
            files: The images.
            points: Landmarks to align each of ``files`` by, ``[N, 5, 2]``.
            indices: Into ``files``.
            label: Of the progress bar.
        """
        task = functools.partial(self._task, files, points)
        for done in in_tasks(task, indices, self.workers, label):  # type: ignore[arg-type]
            yield from done

    def _task(
        self, files: ImageFiles, points: np.ndarray | None, indices: Sequence[int]
    ) -> list[bytes | str]:
        done: list[bytes | str] = []
        for index in map(int, indices):
            try:
                done.append(self._one(files, index, None if points is None else points[index]))
            except UnreadableImageError as error:
                done.append(str(error))
        return done

    def _one(self, files: ImageFiles, index: int, points: np.ndarray | None) -> bytes:
        if points is not None:
            return self._anew(decode_aligned(io.BytesIO(files.encoded(index)), points, self.size))
        pixels = files.read(index, self.size, self.fit)  # also of one that is kept: it may be cut short
        stored = files.encoded(index)
        return stored if self._can_stay(stored) else self._anew(pixels)

    def _can_stay(self, stored: bytes) -> bool:
        if not stored.startswith((b"\xff\xd8", b"\x89PNG")):
            return False
        with Image.open(io.BytesIO(stored)) as image:
            return (
                image.format in ("JPEG", "PNG")
                and (image.mode, image.height, image.width) == ("RGB", *self.size)
                and not (image.has_transparency_data or needs_opencv(image))
                and image.getexif().get(ExifTags.Base.Orientation, 1) not in range(2, 9)
            )

    def _anew(self, pixels: np.ndarray) -> bytes:
        image, file = Image.fromarray(pixels), io.BytesIO()
        if self.quality is None:
            image.save(file, "PNG")
        else:
            image.save(file, "JPEG", quality=self.quality, subsampling="4:4:4")
        return file.getvalue()
