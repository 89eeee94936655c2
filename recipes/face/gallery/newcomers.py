"""Embed the images that a gallery does not have yet: one face of each, and no face under two names."""

import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError, decode_upright

from ...data.faces.aligned import NO_FACE, AlignedFiles, find_and_choose
from ...data.faces.choice import agreement, prominence
from ...data.faces.crops import crop_face
from ...data.faces.detection import find_faces
from ...data.faces.kinds import Kind
from ...data.sources.files import ImageFiles
from ...data.splits.digests import UNKNOWN, read_digests
from ...errors import quote_some
from .index import NOBODY, Index
from .model import Model

_SAME_FACE = 0.99  # the cosine of one crop with itself, on any device
_WITNESSES = 8


@dataclass
class Newcomers:
    """Faces that are ready to be enrolled.

    Attributes:
        skipped: Why each of these images gave none.
        never_alone: The new people who are with others in all of their photos.
    """

    kind: Kind
    names: list[str]
    embeddings: np.ndarray
    digests: np.ndarray
    skipped: dict[str, str] = field(default_factory=dict)
    never_alone: list[str] = field(default_factory=list)

    def doubts(self) -> str:
        return (
            f"No photo shows {quote_some(self.never_alone)} alone, so another's face may have been taken. "
            "If it was, add such a photo, remove the person and enrol them again."
        )


def embed_new(model: Model, files: ImageFiles, names: list[str], kind: Kind, index: Index) -> Newcomers:
    """Embed a face of each image, unless its person already has that image. ``names`` are the labels'."""
    people = [names[label] for label in files.labels.tolist()]
    digests = read_digests(files, np.ones(len(files), bool), model.workers)
    enrolled = {(name, digest) for name, digest, _ in _enrolled_with(index, digests)}
    pairs, seen = list(zip(people, digests.tolist(), strict=True)), set(enrolled)
    is_new = np.zeros(len(files), bool)
    for place, pair in enumerate(pairs):
        is_new[place] = pair not in seen or pair[1] == UNKNOWN
        seen.add(pair)

    places, source, skipped, never_alone = np.arange(len(files)), files, {}, []
    if kind == "photos" and is_new.any():
        if not (has_news := np.isin(files.labels, files.labels[is_new])).all():
            places, source = places[has_news], files.select(has_news)
        size = model.network.image_sizes.decoded
        source = aligned = find_and_choose(source, model.workers, size, model.network.embed)
        skipped = dict.fromkeys(aligned.faceless, NO_FACE) | aligned.unreadable
        places, photos = places[aligned.indices], defaultdict(list)
        for photo, place in enumerate(places.tolist()):
            photos[people[place]].append(photo)
        for name, theirs in photos.items():
            if name not in index.names:
                never_alone += [name] * all(len(find_faces(aligned.encoded(each))) > 1 for each in theirs)
            elif enrolled.isdisjoint(pairs[place] for place in places[theirs]):
                witnesses = np.flatnonzero(index.people == index.names[name])[:_WITNESSES]
                _choose_by_enrolled(model, aligned, theirs, index.embeddings(witnesses))

    wanted = np.flatnonzero(is_new[places])
    places, rows = places[wanted], np.zeros((len(wanted), index.embedding_size), np.float32)
    failures: dict[int, str] = {}
    for row, face in enumerate(model.one_each(source, wanted.tolist())):
        if isinstance(face, UnreadableImageError):
            failures[row] = str(face)
        else:
            rows[row] = face.rows[0]
    failures |= _shared_faces(index, [pairs[place] for place in places], rows)
    skipped |= {files.name(places[row]): reason for row, reason in failures.items()}
    places, rows = np.delete(places, list(failures)), np.delete(rows, list(failures), 0)
    kept = [people[place] for place in places]
    return Newcomers(kind, kept, rows, digests[places], skipped, sorted({*never_alone} & {*kept}))


def _enrolled_with(index: Index, digests: np.ndarray) -> Iterator[tuple[str, int, int]]:
    """The name, the digest and the place of each enrolled face that is from one of these images."""
    everyone = list(index.names)
    is_found = np.isin(index.digests, digests[digests != UNKNOWN]) & (index.people != NOBODY)
    for face in np.flatnonzero(is_found).tolist():
        yield everyone[index.people[face]], int(index.digests[face]), face


def _choose_by_enrolled(model: Model, aligned: AlignedFiles, photos: list[int], enrolled: np.ndarray) -> None:
    """Choose anew in ``photos``, by ``enrolled`` faces ``[N, D]`` whose own photos are not at hand."""
    size = model.network.image_sizes.decoded
    for index in photos:
        if len(faces := find_faces(content := aligned.encoded(index))) > 1:
            photo = decode_upright(io.BytesIO(content))
            rows = model.network.embed(np.stack([crop_face(photo, face.points, size) for face in faces]))
            gains = agreement([rows, *enrolled[:, None]], 1 + len(enrolled), np.asarray)[0]
            face = faces[int((prominence(faces, (photo.height, photo.width)) + gains).argmax())]
            aligned.boxes[index], aligned.points[index] = face.box, face.points


def _shared_faces(index: Index, pairs: list[tuple[str, int]], rows: np.ndarray) -> dict[int, str]:
    """Why each of the ``rows`` is left out that another name has too. A search would give the older name.

    ``pairs`` are their names and digests. Two faces of one photo may well be two people.
    """
    claims: dict[int, list[tuple[str, np.ndarray, str]]] = defaultdict(list)
    for name, digest, face in _enrolled_with(index, np.array([digest for _, digest in pairs], np.int64)):
        reason = f"it is enrolled as {name!r}. If that is wrong, remove that person as you enrol"
        claims[digest].append((name, index.embeddings(np.array([face]))[0], reason))
    for (name, digest), row in zip(pairs, rows, strict=True):
        claims[digest].append((name, row, f"it is given as {name!r} too"))
    shared = {}
    for place, ((name, digest), row) in enumerate(zip(pairs, rows, strict=True)):
        reasons = (
            why for other, theirs, why in claims[digest] if other != name and row @ theirs > _SAME_FACE
        )
        if reason := next(reasons, ""):
            shared[place] = reason
    return shared
