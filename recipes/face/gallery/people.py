"""A gallery's people, and what the commands and ``Gallery`` both do with them."""

import hashlib
import itertools
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...data.faces.aligned import NO_FACE, find_and_choose
from ...data.faces.kinds import Kind
from ...data.images.decode import UnreadableImageError
from ...data.sources.files import ImageFiles
from ...errors import UserError, quote_some
from .file import Header, Stamp, read_gallery, stamp, write_gallery
from .index import NOBODY, Index
from .model import Faces, Model
from .threshold import MIN_PEOPLE, fit_tail

UNKNOWN = "unknown"
_PHOTOS_A_SEARCH = 512  # each search reads the whole gallery


@dataclass
class Newcomers:
    """Faces that are ready to be enrolled, and why each of the ``skipped`` images gave none."""

    kind: Kind
    embeddings: np.ndarray
    names: list[str] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


class People:
    """The faces in ``index``, and the rest of their file in ``header``."""

    def __init__(self, header: Header, index: Index, path: Path | None = None, read_at: Stamp = None) -> None:
        self.header, self.index, self.path, self._stamp = header, index, path, read_at

    @classmethod
    def none_yet(cls, model: Model, path: Path | None = None) -> Self:
        return cls(Header(model.record), Index(model.network.embedding_size), path)

    @classmethod
    def read(cls, path: Path) -> Self:
        read_at = stamp(path)
        return cls(*read_gallery(path), path, read_at)

    def write(self, path: Path) -> None:
        is_own = self.path is not None and path.resolve() == self.path.resolve()
        self._stamp = write_gallery(path, self.header, self.index, self._stamp if is_own else stamp(path))
        self.path = path

    def accept(self, model: Model) -> None:
        """Refuse another model, and note where this one is now."""
        if model.record.fingerprint != self.header.model.fingerprint:
            raise UserError(
                f"{self.path} was made with another model, or other preprocessing: {self.header.model}\n"
                f"Its embeddings cannot be compared with those of {model.record}\n"
                "Give its own model as it was then, or enrol the people again into a new gallery."
            )
        self.header.model = model.record

    def add(self, names: list[str], embeddings: np.ndarray, digests: np.ndarray) -> None:
        if names:
            self.index.add(names, embeddings, digests)
            self.header.tail = None

    def remove(self, name: str) -> int:
        """Give how many faces the person had."""
        if (name := unicodedata.normalize("NFC", name)) not in self.index.names:
            start = name.casefold()[:3]
            near = [other for other in self.index.names if other.casefold().startswith(start)]
            known = quote_some(near or list(self.index.names)) or "nobody"
            raise UserError(f"Nobody in the gallery is called {name!r}. It has {known}.")
        self.header.tail = None
        return self.index.remove(name)

    def embed_new(self, model: Model, files: ImageFiles) -> Newcomers:
        """Embed a face of each image, unless its person is already enrolled with that image."""
        names = [checked_name(name) for name in files.class_names]
        kind, digests = model.kind_of(files, self.header.kind), self._new_digests(files, names)
        new = Newcomers(kind, np.empty((len(digests), self.index.embedding_size), np.float32))
        places, source = np.arange(len(files)), files
        if kind == "photos" and digests:
            if not (has_news := np.isin(files.labels, files.labels[list(digests)])).all():
                places, source = places[has_news], files.select(has_news)
            size = model.network.image_sizes.decoded
            source = aligned = find_and_choose(source, model.workers, size, model.network.embed)
            new.skipped = dict.fromkeys(aligned.faceless, NO_FACE) | aligned.unreadable
            places = places[aligned.indices]
        wanted = [index for index, place in enumerate(places.tolist()) if place in digests]
        for place, face in zip(places[wanted].tolist(), model.one_each(source, wanted), strict=True):
            if isinstance(face, UnreadableImageError):
                new.skipped[files.name(place)] = str(face)
            else:
                new.embeddings[len(new.names)] = face.rows[0]
                new.names.append(names[files.labels[place]])
                new.digests.append(digests[place])
        return new

    def enroll(self, new: Newcomers) -> None:
        self.add(new.names, new.embeddings[: len(new.names)], np.array(new.digests, np.uint64))
        self.header.kind = self.header.kind or (new.kind if new.names else None)

    def _new_digests(self, files: ImageFiles, names: list[str]) -> dict[int, int]:
        """The digest of each image that is new to its person, by its place. 0 if it cannot be read."""
        index, new = self.index, {}
        theirs = np.isin(index.people, [index.names[name] for name in names if name in index.names])
        everyone = list(index.names)
        pairs = zip(index.people[theirs].tolist(), index.digests[theirs].tolist(), strict=True)
        seen = {(everyone[person], digest) for person, digest in pairs}
        for place, label in enumerate(files.labels.tolist()):
            digest = 0
            with suppress(UnreadableImageError):
                digest = int.from_bytes(hashlib.sha256(files.encoded(place)).digest()[:8])
            if not digest or (names[label], digest) not in seen:
                seen.add((names[label], digest))
                new[place] = digest
        return new

    def estimate(self, false_match_rate: float) -> float | None:
        """The threshold for that rate. None if there are too few people."""
        if not 0 < false_match_rate < 1:
            raise UserError(f"false_match_rate={false_match_rate} must be between 0 and 1, such as 0.01.")
        self.header.tail = self.header.tail or fit_tail(self.index)
        return self.header.tail.threshold(false_match_rate) if self.header.tail else None

    def too_few(self) -> str:
        """The words for a gallery that gives no ``estimate``."""
        stored = self.header.model.threshold
        return (
            f"The gallery is too small to estimate a threshold from false_match_rate: it has "
            f"{len(self.index.names)} of the {MIN_PEOPLE} people that takes.\n"
        ) + (
            "Its model has no stored threshold. Identify with threshold=COSINE, such as one that "
            "`fulgurite export` measures, or enrol more people."
            if stored is None
            else f"The model's stored threshold, {stored:.3f}, stands in for it, and may name more strangers."
        )

    def threshold(self, false_match_rate: float) -> float:
        """The ``estimate``, or else the model's stored threshold."""
        if (estimate := self.estimate(false_match_rate)) is not None:
            return estimate
        if self.header.model.threshold is None:
            raise UserError(self.too_few())
        return self.header.model.threshold

    def identify(
        self, model: Model, files: ImageFiles, kind: Kind, threshold: float
    ) -> Iterator[dict[str, Any] | UnreadableImageError]:
        """For each image, the ``boxes``, ``scores`` and ``names`` of its faces."""
        everyone, images = list(self.index.names), model.every_face(files, kind)
        while chunk := list(itertools.islice(images, _PHOTOS_A_SEARCH)):
            rows = [each.rows for each in chunk if isinstance(each, Faces)]
            people, scores = self.index.search(np.concatenate(rows) if rows else np.empty((0, 0)))
            people, scores = np.where(scores > threshold, people, NOBODY)[:, 0].tolist(), scores[:, 0]
            start = 0
            for each in chunk:
                if isinstance(each, UnreadableImageError):
                    yield each
                    continue
                faces, start = slice(start, start + len(each.boxes)), start + len(each.boxes)
                names = [UNKNOWN if person == NOBODY else everyone[person] for person in people[faces]]
                yield {"boxes": each.boxes.astype(np.float32), "scores": scores[faces], "names": names}

    def require_somebody(self) -> None:
        if not self.index.names:
            raise UserError(f"{self.path or 'The gallery'} has nobody in it. Enrol people first.")


def checked_name(name: object) -> str:
    """A name in Unicode's composed form, which is how it is typed. macOS gives folders the other."""
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"{name!r} is no name. Give each person's name as text.")
    if name.strip().casefold() == UNKNOWN:
        raise UserError(f"Nobody can be called {name!r}, as strangers are. Rename them, or leave them out.")
    return unicodedata.normalize("NFC", name)
