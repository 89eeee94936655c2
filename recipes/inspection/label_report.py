"""``check`` with a model: embed a set, and list and draw what speaks against its labels."""

import io
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np
from torch import Tensor

from fulgurite.data.images.decode import UnreadableImageError

from ..data.images.sizes import ImageSizes
from ..data.loading.parallel import map_images
from ..data.sources.files import ImageFiles
from ..system.spreadsheet import to_csv
from ..tracking.plots import captioned_sheet, name_lines
from .dataset_report import DatasetReport
from .labels import Identities

FILES = ("wrong_labels.csv", "wrong_labels.png", "same_identity.csv", "same_identity.png")
_LISTED_SHARE, _LEAST_LISTED, _MOST_LISTED = 0.05, 20, 100_000
_LEAST_DRAWN, _MOST_DRAWN = 8, 50

Embed = Callable[[np.ndarray, list[str]], np.ndarray]  # uint8 [B, H, W, 3] and their paths, to unit [B, D]
_Cell = tuple[int | None, str]  # a photo and its heading


@dataclass
class LabelCheck:
    """Takes the ``sources``, such as a training and a validation folder, as one set."""

    sources: Sequence[ImageFiles]
    sizes: ImageSizes

    def add_to(self, report: DatasetReport, embed: Embed, batch_size: int) -> None:
        with tempfile.TemporaryFile() as file:
            self._embed(file, embed, batch_size, report.workers)
            if len(self._names) < 2:
                report.add_fatal("Labels cannot be compared: it takes images of two or more identities.")
                return
            embeddings = np.memmap(file, np.float32, "r").reshape(len(self._labels), -1)
            self._identities = Identities(embeddings, self._labels)
            self._add_wrong_labels(report)
            self._add_twins(report)

    def _embed(self, file: IO[bytes], embed: Embed, batch_size: int, workers: int) -> None:
        """Write the embeddings of the images that can be read, and note whose they are."""
        numbers: dict[str, int] = {}
        labels, self._kept = [np.empty(0, np.int64)], []
        for files in self.sources:
            read = partial(files.read, size=self.sizes.decoded, fit=self.sizes.fit)
            decoded = map_images(
                read, range(len(files)), workers, "Embedding", prefetch=files.prefetch, chunk_size=batch_size
            )
            readable = ((index, x) for index, x in enumerate(decoded) if isinstance(x, np.ndarray))
            is_kept = np.zeros(len(files), bool)
            while batch := dict(itertools.islice(readable, batch_size)):
                embeddings = embed(np.stack(list(batch.values())), list(map(files.path, batch)))
                file.write(embeddings.astype(np.float32).tobytes())
                is_kept[list(batch)] = True
            classes = [numbers.setdefault(name, len(numbers)) for name in self._class_names(files)]
            labels.append(np.array(classes, np.int64)[files.labels[is_kept]])
            self._kept.append(np.flatnonzero(is_kept))
        file.flush()
        present, self._labels = np.unique(np.concatenate(labels), return_inverse=True)
        names = list(numbers)
        self._names = [names[number] for number in present]

    def _class_names(self, files: ImageFiles) -> list[str]:
        """A name means one identity in all sources, but each source may count from 0."""
        if files is self.sources[0]:
            return files.class_names
        return [f"{name} (validation)" if name.isdecimal() else name for name in files.class_names]

    def _add_wrong_labels(self, report: DatasetReport) -> None:
        suspects, photos = self._identities.suspects(), len(self._labels)
        likely, rows, cells = int(suspects.likely.sum()), [], []
        for photo, own, rival, cosine, is_likely in _first_rows(suspects, likely, photos):
            (files, index), label = self._locate(photo), self._labels[photo]
            nearest = self._names[rival], round(cosine, 4)
            rows.append((files.path(index), self._names[label], _yes(is_likely), round(own, 4), *nearest))
            if len(rows) <= _drawn(likely):
                cells.append((photo, "LIKELY WRONG" if is_likely else "less likely"))
                cells += self._examples(label, 2, f"its label, {own:.2f}", without=photo)
                cells += self._examples(rival, 2, f"nearest other, {cosine:.2f}")
        sharing = photos - int((self._identities.sizes == 1).sum())
        line = f"Likely wrong labels: {likely:,} of the {sharing:,} images that share a label"
        columns = ("file", "label", "likely", "cosine", "nearest_label", "nearest_cosine")
        report.files |= {FILES[0]: to_csv(columns, rows), FILES[1]: self._sheet(line, cells, 5)}
        report.metrics["likely_wrong_labels"] = likely
        _tell(report, f"{line}. See {FILES[0]} and {FILES[1]}.", likely)

    def _add_twins(self, report: DatasetReport) -> None:
        twins, sizes = self._identities.twins(), self._identities.sizes
        likely, rows, cells = int(twins.likely.sum()), [], []
        for pair, cosine, is_likely in _first_rows(twins, likely, len(self._names)):
            names = [self._names[identity] for identity in pair]
            rows.append((*names, _yes(is_likely), round(cosine, 4), *sizes[pair].tolist()))
            if len(rows) <= _drawn(likely):
                heading = f"{'LIKELY ONE' if is_likely else 'less likely'}, {cosine:.2f}"
                cells += self._examples(pair[0], 3, heading) + self._examples(pair[1], 3, "… with this")
        line = f"Pairs of labels that are likely one identity: {likely:,}"
        columns = ("label", "other_label", "likely", "cosine", "images", "other_images")
        report.files |= {FILES[2]: to_csv(columns, rows), FILES[3]: self._sheet(line, cells, 6)}
        report.metrics["likely_same_identity"] = likely
        _tell(report, f"{line}. See {FILES[2]} and {FILES[3]}.", likely)

    def _examples(self, identity: int, count: int, heading: str, without: int = -1) -> list[_Cell]:
        photos = self._identities.typical(identity, count, without)
        return [(photo, heading) for photo in photos] + [(None, "")] * (count - len(photos))

    def _locate(self, photo: int) -> tuple[ImageFiles, int]:
        for files, kept in zip(self.sources, self._kept, strict=True):
            if photo < len(kept):
                return files, int(kept[photo])
            photo -= len(kept)
        raise IndexError(photo)

    def _sheet(self, title: str, cells: list[_Cell], columns: int) -> bytes:
        tiles: list[np.ndarray | None] = [None] * len(cells)
        captions: list[list[str]] = [[]] * len(cells)
        for place, (photo, heading) in enumerate(cells):
            if photo is not None:
                (files, index), label = self._locate(photo), self._names[self._labels[photo]]
                captions[place] = [heading, label, name_lines(files.name(index))[-1]]
                with suppress(UnreadableImageError):  # it was changed or removed meanwhile
                    tiles[place] = files.read(index, self.sizes.decoded, self.sizes.fit)
        captioned_sheet(title, tiles, captions, columns=columns).save(png := io.BytesIO(), format="png")
        return png.getvalue()


def _first_rows(columns: Iterable[Tensor], likely: int, among: int) -> Iterable[tuple]:
    """The ``likely`` rows, and as many more as make a twentieth of what they are ``among``."""
    count = min(max(likely, math.ceil(among * _LISTED_SHARE), _LEAST_LISTED), _MOST_LISTED)
    return zip(*(column[:count].tolist() for column in columns), strict=True)


def _tell(report: DatasetReport, line: str, likely: int) -> None:
    """A finding goes before the other problems, of which only the first are printed."""
    if likely:
        report.problems.insert(0, line)
    else:
        report.notes.append(line)


def _drawn(likely: int) -> int:
    return min(max(likely, _LEAST_DRAWN), _MOST_DRAWN)


def _yes(flag: bool) -> str:
    return "yes" if flag else "no"
