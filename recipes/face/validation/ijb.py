"""Read IJB-B and IJB-C from insightface's folder, and pool their faces into templates to verify."""

import copy
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from torch import Tensor

from fulgurite.data.alignment import LANDMARK_ORDER, landmark_problem, warp_to_template
from fulgurite.data.images.decode import UnreadableImageError, decode_upright, upright_size

from ...data.sources.files import ImageFiles
from ...data.sources.listing import visible_entries
from ...errors import UserError
from ...settings import Fit
from .ijb_tables import read_faces, read_points, read_template_pairs

log = logging.getLogger(__name__)

FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_FACES, _PAIRS, _POINTS = "face_tid_mid", "template_pair_label", "name_5pts_score"
_SAMPLES = 25
_STANDARD_SIZE = (112, 112)


class LooseCrops(ImageFiles):
    """Images that are aligned as they are read, by ``points`` ``[N, 5, 2]``.

    The protocol keeps the detector's worst finds, at a low weight, so no shape of the points is refused.
    """

    points: np.ndarray

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        points = self.points[index].astype(np.float64)
        if (points == points[0]).all():
            raise UnreadableImageError("its landmarks are all one point")
        image = np.asarray(decode_upright(self.path(index)))
        try:
            return warp_to_template(image, points, size)
        except cv2.error:
            raise UnreadableImageError("it is too large to align") from None

    def select(self, mask: np.ndarray) -> "LooseCrops":
        kept = copy.copy(self)
        vars(kept).update(vars(super().select(mask)), points=self.points[mask])
        return kept


@dataclass(frozen=True)
class Ijb:
    """N faces in T templates, and P pairs of those.

    Attributes:
        name: ``ijbb`` or ``ijbc``, from the lists' names.
        templates: Each face's, from 0 to T − 1, ``[N]``.
        media: The id of the photo or video that each face is from, ``[N]``.
        scores: The detector's, ``[N]``; ones without that list.
        pairs: Of templates, int32 ``[P, 2]``.
        same: bool ``[P]``.
    """

    name: str
    images: ImageFiles
    templates: np.ndarray
    media: np.ndarray
    scores: np.ndarray
    pair_list: Path
    pairs: np.ndarray
    same: np.ndarray


@dataclass(frozen=True)
class TemplatePairs:
    """``pairs`` of template rows, int32 ``[P, 2]``, and which are the ``same`` person, bool ``[P]``."""

    pairs: Tensor
    same: Tensor

    def require_both_outcomes(self, source: Path) -> None:
        if self.same.all() or not self.same.any():
            raise UserError(f"{source} needs pairs of both kinds: with label 1, and with label 0.")


def pooling_weights(templates: np.ndarray, media: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each face's share of its template, float32 ``[N]``, from its ids and its detector score, all ``[N]``.

    A template is the sum over its media of the mean of score × embedding, so that a video counts as one
    photo. As that is linear, faces are added as they come, and no face's embedding is kept.
    """
    media = np.unique(media, return_inverse=True)[1]
    _, medium, sizes = np.unique(templates * len(media) + media, return_inverse=True, return_counts=True)
    return (scores / sizes[medium]).astype(np.float32)


def read_ijb(folder: Path, size: tuple[int, int]) -> Ijb:
    """Read the lists in ``meta/`` and find the crops, for a model that takes ``size`` = (H, W)."""
    if folder.name.lower() == "meta":
        folder = folder.parent
    face_list, pair_list, point_list = (_find_list(folder, kind) for kind in (_FACES, _PAIRS, _POINTS))
    if not (face_list and pair_list):
        raise UserError(
            f"data.ijb={folder} has no meta/*{_PAIRS if face_list else _FACES}.txt.\n"
            "Give the folder of one data set, such as ijb/IJBC, which holds meta/ and the images' folder."
        )
    names, ids = read_faces(face_list)
    sample = np.unique(np.linspace(0, len(names) - 1, _SAMPLES).astype(int))
    crops, sizes = _find_crops(folder, [names[index] for index in sample])
    points, scores = read_points(point_list, names) if point_list else (None, np.ones(len(names)))
    name = re.sub(rf"[\W_]*{_FACES}.*", "", face_list.name.lower()) or "ijb"

    entries = ((image, name) for image in names)
    if len(sizes) == 1 and (points is None or sizes <= {size, _STANDARD_SIZE}):
        images = ImageFiles(crops, entries)
    elif points is None:
        raise UserError(
            f"The images in {crops} differ in size, so they are not aligned.\n"
            f"Add meta/{name}_{_POINTS}.txt, which has the landmarks to align them by."
        )
    else:
        faults = list(filter(None, map(landmark_problem, points[sample].astype(np.float64))))
        if 2 * len(faults) > len(sample):
            raise UserError(
                f"The landmarks in {point_list} {faults[0]}.\nGive x and y of the {LANDMARK_ORDER}."
            )
        images = LooseCrops(crops, entries)
        images.points = points
    log.info(
        "Taking the faces in %s %s, %s.",
        crops,
        "as loose crops, to be aligned" if isinstance(images, LooseCrops) else "as aligned",
        "weighted by the detector's scores" if (scores != 1).any() else "with no detector's scores",
    )
    known, templates = np.unique(ids[:, 0], return_inverse=True)
    return Ijb(name, images, templates, ids[:, 1], scores, pair_list, *read_template_pairs(pair_list, known))


def _find_list(folder: Path, kind: str) -> Path | None:
    metas = [Path(entry) for entry in visible_entries(folder) if entry.name.lower() == "meta"]
    found = [
        Path(entry)
        for place in metas or [folder]
        for entry in visible_entries(place)
        if re.search(rf"{kind}\.(txt|csv|tsv)$", entry.name.lower())
    ]
    if len(found) > 1:
        raise UserError(f"Both {found[0]} and {found[1].name} are there. Give each data set its own folder.")
    return found[0] if found else None


def _find_crops(folder: Path, names: list[str]) -> tuple[Path, set[tuple[int, int]]]:
    """The folder that has these images, and their sizes. Of several, insightface's own is taken."""
    below = [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]
    found: dict[Path, set[tuple[int, int]]] = {}
    for place in [*below, folder]:
        for name in names:
            with suppress(UnreadableImageError):
                size = upright_size(place / name)
                found.setdefault(place, set()).add(size)
    places = [place for place in found if place.name.lower() == "loose_crop"] or list(found)
    if not places:
        raise UserError(
            f"No folder in {folder} has the listed images. Add loose_crop/{names[0]} and the rest."
        )
    if len(places) > 1 and not Path(names[0]).is_absolute():
        raise UserError(f"Both {places[0]} and {places[1]} hold the listed images. Move one of them away.")
    return places[0], found[places[0]]
