"""A gallery's people, and what the commands and ``Gallery`` both do with them."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError

from ...data.faces.kinds import Kind
from ...data.sources.files import ImageFiles
from ...errors import UserError, quote_some
from .file import Header, Stamp, read_gallery, stamp, write_gallery
from .index import NOBODY, Index
from .model import Faces, Model
from .names import UNKNOWN, checked_name
from .newcomers import Newcomers, embed_new
from .threshold import MIN_PEOPLE, fit_tail, scores_as_strangers

_PHOTOS_A_SEARCH = 512  # each search reads the whole gallery


class People:
    """The faces in ``index``, and the rest of their file in ``header``."""

    def __init__(self, header: Header, index: Index, path: Path | None = None, read_at: Stamp = None) -> None:
        self.header, self.index, self.path = header, index, path
        self._stamps = {path.resolve(): read_at} if path else {}  # of each file, as it was read or written

    @classmethod
    def none_yet(cls, model: Model, path: Path | None = None) -> Self:
        return cls(Header(model.record), Index(model.network.embedding_size), path)

    @classmethod
    def read(cls, path: Path) -> Self:
        read_at = stamp(path)
        return cls(*read_gallery(path), path, read_at)

    def write(self, path: Path) -> None:
        file = path.resolve()
        self._stamps[file] = write_gallery(file, self.header, self.index, self._stamps.get(file, stamp(file)))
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
        if (name := checked_name(name)) not in self.index.names:
            start = name.casefold()[:3]
            near = [other for other in self.index.names if other.casefold().startswith(start)]
            known = quote_some(near or list(self.index.names)) or "nobody"
            raise UserError(f"Nobody in the gallery is called {name!r}. It has {known}.")
        self.header.tail = None
        return self.index.remove(name)

    def embed_new(self, model: Model, files: ImageFiles) -> Newcomers:
        names = [checked_name(name) for name in files.class_names]
        return embed_new(model, files, names, model.kind_of(files, self.header.kind), self.index)

    def enroll(self, new: Newcomers) -> None:
        self.add(new.names, new.embeddings, new.digests)
        self.header.kind = self.header.kind or (new.kind if new.names else None)

    def estimate(self, false_match_rate: float) -> float | None:
        """The threshold for that rate. None if there are too few people."""
        if not 0 < false_match_rate < 1:
            raise UserError(f"false_match_rate={false_match_rate} must be between 0 and 1, such as 0.01.")
        self.header.tail = self.header.tail or fit_tail(self.index)
        return self.header.tail.threshold(false_match_rate) if self.header.tail else None

    def too_few(self) -> str:
        """The words for a gallery that gives no ``estimate``."""
        stored, count = self.header.model.threshold, len(self.index.names)
        words = (
            f"The gallery is too small to estimate a threshold from false_match_rate: it has {count} of the "
            f"{MIN_PEOPLE} people that takes.\n"
        ) + (
            "Its model has no stored threshold. Identify with threshold=COSINE, or enrol more people."
            if stored is None
            else f"The model's stored threshold, {stored:.3f}, stands in for it, and may name more strangers."
        )
        if count > 1:
            highest = scores_as_strangers(self.index).max()
            words += f"\nIts people score up to {highest:.2f} with each other. Some strangers score higher."
        return words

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
