"""Find the extra validation sets: ``.bin`` files, IJB, and query and gallery. They are decoded later."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...data.sources.layouts import existing_path, find_rec
from ...data.splits.overlap import Overlap
from ...errors import UserError
from .bin_search import Origin, bins_beside, named_bins, read_found
from .ijb import read_ijb
from .retrieval_files import find_retrieval_files
from .sets import Load, ValidationSet, bin_set, ijb_set, retrieval_set

ErrorHandler = Callable[[], AbstractContextManager[None]]
_Maker = Callable[[Load, Overlap], list[ValidationSet]]


@dataclass
class ExtraSets:
    """Validation sets whose lists have been read, and whose images have not.

    Attributes:
        replace_holdout: A run needs no hold-out. A ``.bin`` that was only found replaces it for RecordIO
            alone, which comes with its own.
        images: How many they have in all.
    """

    replace_holdout: bool
    images: int = 0
    _makers: list[_Maker] = field(default_factory=list)
    _names: dict[str, Path] = field(default_factory=dict)

    def add(self, make: _Maker, images: int, name: str, source: Path) -> None:
        if (other := self._names.setdefault(name, source)) != source:
            raise UserError(f"{other} and {source} would both be reported as {name}. Rename one.")
        self._makers.append(make)
        self.images += images

    def load(self, load: Load, overlap: Overlap, error_handler: ErrorHandler) -> list[ValidationSet]:
        sets = []
        while self._makers:  # popped, so that the encoded images are freed once they are cached
            with error_handler():
                sets += self._makers.pop(0)(load, overlap)
        return sets


@dataclass(frozen=True)
class ExtraSources:
    """The ``data`` keys of the same names."""

    bins: str | list[str] | None
    ijb: str | None
    query: str | None
    gallery: str | None

    def __post_init__(self) -> None:
        if (self.query is None) != (self.gallery is None):
            raise UserError(
                "data.query and data.gallery go together. "
                "To search one set with each of its own images, give it as both."
            )

    @property
    def are_named(self) -> bool:
        return bool(self.bins or self.ijb or self.query)

    def find(
        self, root: Path | None, size: tuple[int, int], error_handler: ErrorHandler, *, only_pairs: bool
    ) -> ExtraSets:
        found = ExtraSets(replace_holdout=bool(self.ijb or self.query))
        files = []
        with error_handler():
            files = (
                named_bins(self.bins, root) if self.bins is not None else bins_beside(root) if root else []
            )
        for file, origin in files:
            with error_handler():
                if content := read_found(file, origin):
                    found.add(partial(bin_set, content), len(content.images), file.stem, file)
                    found.replace_holdout = (
                        found.replace_holdout or self.bins is not None or _comes_with_records(origin, root)
                    )
        if self.ijb and not only_pairs:
            with error_handler():
                ijb = read_ijb(existing_path(self.ijb, "data.ijb"), size)
                found.add(partial(ijb_set, ijb), len(ijb.images), ijb.name, ijb.pair_list)
        if self.query and self.gallery and not only_pairs:
            with error_handler():
                query = gallery = find_retrieval_files(existing_path(self.query, "data.query"), "data.query")
                if (other := existing_path(self.gallery, "data.gallery")).resolve() != query.source.resolve():
                    gallery = find_retrieval_files(other, "data.gallery")
                images = len(query.files) + len(gallery.files) * (gallery is not query)
                found.add(partial(retrieval_set, query, gallery), images, "", other)
        return found


def _comes_with_records(origin: Origin, root: Path | None) -> bool:
    return origin is Origin.INSIDE and root is not None and find_rec(root) is not None
