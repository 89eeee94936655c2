"""Find the extra validation sets: ``.bin`` files, IJB, and query and gallery. They are decoded later."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...data.sources.layouts import existing_path, find_rec
from ...data.splits.overlap import Overlap
from ...errors import UserError
from .bin_search import Origin, bins_beside, named_bins, read_found
from .ijb import read_ijb
from .retrieval import find_retrieval_files
from .sets import Load, ValidationSet, bin_set, ijb_set, retrieval_set

_Maker = Callable[[Load, Overlap], list[ValidationSet]]


@dataclass
class ExtraSets:
    """The sets of the ``data`` keys of these names. ``find`` reads their lists, and ``load`` their images.

    Attributes:
        error_handler: Wraps the work on each set.
        replace_holdout: A run needs no hold-out. A ``.bin`` that was only found replaces it for RecordIO
            alone, which comes with its own.
        images: How many they have in all.
    """

    bins: str | list[str] | None
    ijb: str | None
    query: str | None
    gallery: str | None
    error_handler: Callable[[], AbstractContextManager[None]]

    def __post_init__(self) -> None:
        if (self.query is None) != (self.gallery is None):
            raise UserError(
                "data.query and data.gallery go together. "
                "To search one set with each of its own images, give it as both."
            )

    @property
    def are_named(self) -> bool:
        return bool(self.bins or self.ijb or self.query)

    def find(self, root: Path | None, size: tuple[int, int], *, only_pairs: bool) -> None:
        self.replace_holdout, self.images = bool(self.ijb or self.query), 0
        self._found: dict[str, tuple[Path, _Maker]] = {}
        files = []
        with self.error_handler():
            if self.bins is not None:
                files = named_bins(self.bins, root)
            elif root:
                files = bins_beside(root)
        for file, origin in files:
            with self.error_handler():
                if content := read_found(file, origin):
                    self._add(file.stem, file, len(content.images), partial(bin_set, content))
                    if self.bins is not None or (origin is Origin.INSIDE and root and find_rec(root)):
                        self.replace_holdout = True
        if self.ijb and not only_pairs:
            with self.error_handler():
                ijb = read_ijb(existing_path(self.ijb, "data.ijb"), size)
                self._add(ijb.name, ijb.pair_list, len(ijb.images), partial(ijb_set, ijb))
        if self.query and self.gallery and not only_pairs:
            with self.error_handler():
                query = gallery = find_retrieval_files(existing_path(self.query, "data.query"), "data.query")
                if (other := existing_path(self.gallery, "data.gallery")).resolve() != query.source.resolve():
                    gallery = find_retrieval_files(other, "data.gallery")
                images = len(query.files) + len(gallery.files) * (gallery is not query)
                self._add("", other, images, partial(retrieval_set, query, gallery))

    def load(self, load: Load, load_faces: Load, overlap: Overlap) -> list[ValidationSet]:
        """Query and gallery may be photos, and go to ``load_faces``. Published sets have their crops."""
        sets = []
        for name in list(self._found):
            with self.error_handler():  # popped, so that the encoded images are freed once they are cached
                sets += self._found.pop(name)[1](load if name else load_faces, overlap)
        return sets

    def _add(self, name: str, source: Path, images: int, make: _Maker) -> None:
        if name in self._found:
            raise UserError(
                f"{self._found[name][0]} and {source} would both be reported as {name}. Rename one."
            )
        self._found[name] = source, make
        self.images += images
