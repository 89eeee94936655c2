"""A set of photos as the aligned crops of their chosen faces."""

import io
import itertools
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from torch.utils.data import get_worker_info

from fulgurite.data.images.decode import UnreadableImageError, decode_upright, upright_size

from ...settings import Fit
from ..loading.parallel import map_images
from ..sources.files import ImageFiles
from . import yunet
from .choice import Embed, agreement, choose_face, prominence
from .crops import crop_face, decode_face
from .detection import detect_faces, find_faces

NO_FACE = "no face was found in it"
_CHUNK = 2  # so that a few large photos occupy all cores too
_MAX_RIVALS, _WITNESSES = 16, 8  # faces of a photo, and photos of a person, that are compared


class AlignedFiles(ImageFiles):
    """The photos of ``source`` that have a face, under the same names and labels. ``read`` gives the face.

    Attributes:
        indices: Where in ``source`` each is, ``[N]``.
        boxes: Of the chosen faces, ``[N, 4]``.
        points: Their landmarks, ``[N, 5, 2]``.
        faceless: The names of the photos that have none.
        unreadable: Those that cannot be read, with the reasons.
    """

    def __init__(
        self, source: ImageFiles, indices: np.ndarray, boxes: np.ndarray, points: np.ndarray
    ) -> None:
        self.source, self.indices, self.boxes, self.points = source, indices, boxes, points
        self.folder, self.class_names, self.labels = source.folder, source.class_names, source.labels[indices]
        self.names_are_indices = source.names_are_indices
        self.faceless: list[str] = []
        self.unreadable: dict[str, str] = {}

    @property
    def packed_in(self) -> Path | None:
        return self.source.packed_in

    def name(self, index: int) -> str:
        return self.source.name(int(self.indices[index]))

    def path(self, index: int) -> str:
        return self.source.path(int(self.indices[index]))

    def encoded(self, index: int) -> bytes:
        return self.source.encoded(int(self.indices[index]))

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        use_one_core()
        return decode_face(io.BytesIO(self.encoded(index)), self.points[index], size)

    def select(self, mask: np.ndarray) -> "AlignedFiles":
        kept = np.zeros(len(self.source), bool)
        kept[self.indices[mask]] = True
        return AlignedFiles(
            self.source.select(kept), np.arange(kept.sum()), self.boxes[mask], self.points[mask]
        )


def find_and_choose(
    files: ImageFiles, workers: int, size: tuple[int, int], embed: Embed | None = None, by_person: bool = True
) -> AlignedFiles:
    """Find the faces of all photos, in ``workers`` processes, and choose one in each.

    Args:
        size: Of the crops that are compared, (H, W).
        embed: A face model that takes those, to compare with.
        by_person: The labels are people, so a face that is in its label's other photos is preferred.
    """
    yunet.detector()  # once, and before the workers start
    rivals: dict[int, np.ndarray] = {}  # the rows of the photos with several faces
    chosen, faceless, unreadable = np.full((len(files), 15), np.nan), [], {}
    work = partial(_ranked_faces, files)
    found = map_images(work, range(len(files)), workers, "Finding faces", chunk_size=_CHUNK)
    for index, rows in enumerate(found):
        if isinstance(rows, UnreadableImageError):
            unreadable[files.name(index)] = str(rows)
        elif not len(rows):
            faceless.append(files.name(index))
        else:
            chosen[index] = rows[0]
            if by_person and len(rows) > 1:
                rivals[index] = rows
    indices = np.flatnonzero(~np.isnan(chosen[:, 0]))
    _choose_by_agreement(files, indices, chosen, rivals, size, embed, workers)
    aligned = AlignedFiles(files, indices, chosen[indices, :4], chosen[indices, 4:14].reshape(-1, 5, 2))
    aligned.faceless, aligned.unreadable = faceless, unreadable
    return aligned


def prominent_face(content: bytes, size: tuple[int, int], *, cache: bool = True) -> np.ndarray:
    """The crop of one photo's most prominent face. Raises ``UnreadableImageError``, also if it has none."""
    use_one_core()
    faces = find_faces(content) if cache else detect_faces(decode_upright(io.BytesIO(content)))
    if face := choose_face(faces, upright_size(io.BytesIO(content))):
        return decode_face(io.BytesIO(content), face.points, size)
    raise UnreadableImageError(NO_FACE)


def use_one_core() -> None:
    if get_worker_info():
        cv2.setNumThreads(0)  # 1 would wait for the parent's threads, which a fork does not have


def _ranked_faces(files: ImageFiles, index: int) -> np.ndarray:
    """A row for each face, the most prominent first: its box, its points and its prominence."""
    use_one_core()
    if not (faces := find_faces(content := files.encoded(index))):
        return np.empty((0, 15))
    ranks = prominence(faces, upright_size(io.BytesIO(content))) if len(faces) > 1 else np.zeros(1)
    rows = np.array([[*face.box, *face.points.flat, rank] for face, rank in zip(faces, ranks, strict=True)])
    return rows[np.argsort(-ranks, kind="stable")[:_MAX_RIVALS]]


def _choose_by_agreement(
    files: ImageFiles,
    indices: np.ndarray,
    chosen: np.ndarray,
    rivals: dict[int, np.ndarray],
    size: tuple[int, int],
    embed: Embed | None,
    workers: int,
) -> None:
    """Correct the rows of ``chosen``. The best witnesses of a person are their photos with one face."""
    order = indices[np.argsort(files.labels[indices], kind="stable")]
    people = []
    for photos in np.split(order, np.flatnonzero(np.diff(files.labels[order])) + 1):
        doubtful = [index for index in photos.tolist() if index in rivals]
        if doubtful and len(photos) > 1:
            sure = [index for index in photos.tolist() if index not in rivals][:_WITNESSES]
            people.append([(index, rivals.get(index, chosen[index, None])) for index in sure + doubtful])
    work = partial(_best_rows, files, size, embed)
    results = map_images(work, people, 0 if embed else workers, "Choosing faces", chunk_size=_CHUNK)
    for photos, best in zip(people, results, strict=True):  # type: ignore[assignment]
        if not isinstance(best, UnreadableImageError):  # changed since it was read, and named when it is next
            chosen[[index for index, _ in photos]] = best


def _best_rows(
    files: ImageFiles, size: tuple[int, int], embed: Embed | None, photos: list[tuple[int, np.ndarray]]
) -> np.ndarray:
    def crops(index: int, rows: np.ndarray) -> np.ndarray:
        photo = decode_upright(io.BytesIO(files.encoded(index)))
        return np.stack([crop_face(photo, row[4:14].reshape(5, 2), size) for row in rows])

    use_one_core()
    gains = agreement(itertools.starmap(crops, photos), _WITNESSES, embed)
    return np.array(
        [rows[(rows[:, 14] + gain).argmax()] for (_, rows), gain in zip(photos, gains, strict=True)]
    )
