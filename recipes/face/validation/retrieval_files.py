"""List the images of ``data.query`` or ``data.gallery``, with their identities and cameras."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...data.sources.files import ImageFiles
from ...data.sources.layouts import find_images
from ...data.sources.listing import visible_entries
from ...data.sources.reid_names import camera_of, is_junk, named_by_identity
from ...errors import UserError


@dataclass(frozen=True)
class RetrievalFiles:
    """Labelled images from ``source``. ``has_cameras`` says that their names tell who took them.

    ``digests``, ``[N]``, tell the copies of an image.
    """

    source: Path
    files: ImageFiles
    has_cameras: bool
    digests: np.ndarray | None = None

    def view(self, index: int) -> str:
        """A match from the query's own view is too easy to count: its camera, or else its very photo."""
        camera = camera_of(self.files.name(index)) if self.has_cameras else None
        if camera is not None:
            return f"camera {camera}"
        return self.files.path(index) if self.digests is None else f"photo {self.digests[index]}"

    def select(self, mask: np.ndarray) -> "RetrievalFiles":
        if mask.all():
            return self
        digests = None if self.digests is None else self.digests[mask]
        return RetrievalFiles(self.source, self.files.select(mask), self.has_cameras, digests)

    @property
    def identities(self) -> list[str]:
        """The classes' names. Beside cameras, the folder ``0002`` is the identity 2 of a file's name."""
        names = self.files.class_names
        return [str(int(name)) if self.has_cameras and name.isdecimal() else name for name in names]


def find_retrieval_files(source: Path, key: str) -> RetrievalFiles:
    """Anything that ``data.root`` may be, or one folder of images that are named by identity and camera."""
    entries = visible_entries(source) if source.is_dir() else []
    named = named_by_identity(source, (entry.name for entry in entries))
    files = find_images(source) if named is None else named
    if not len(files):
        raise UserError(
            f"{key}={source} holds no labelled images.\nGive a folder for each identity or product, a list "
            "of 'path label' lines, or names with identity and camera, such as 0002_c1_0451.jpg."
        )
    names = [files.name(index) for index in range(len(files))]
    has_cameras = 2 * sum(camera_of(name) is not None for name in names) > len(names)  # one may fit by chance
    if has_cameras and (junk := np.array([is_junk(name) for name in names])).any():
        files = files.select(~junk)
    return RetrievalFiles(source, files, has_cameras)
