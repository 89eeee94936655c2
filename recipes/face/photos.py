"""Apply ``data.align`` to the sets of a run, or of a pack, and keep the list of photos without a face."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..config.planning import Plan
from ..data.faces.aligned import NO_FACE, AlignedFiles, find_and_choose, prominent_face
from ..data.faces.choice import Embed
from ..data.faces.kinds import SAMPLE, Alignment, Kind
from ..data.images.convert import encode_image
from ..data.images.resized import decode_image
from ..data.loading.image_sets import ImageSet
from ..data.sources.files import ImageFiles
from ..errors import UserError
from ..inference.inputs import alignment_of
from ..inference.network import Network
from ..inspection.preview import ORIGINAL_SIZE, Source, labelled_sources
from ..settings import Fit
from ..system.output_folder import atomic_write
from ..system.spreadsheet import to_csv
from .validation.sets import Load

log = logging.getLogger(__name__)

FACELESS = "faceless.csv"
_MAX_WARNINGS = 10
_SETS = ("root", "val_root", "pairs", "query", "gallery")


def lazy_model(plan: Plan) -> Embed:
    """The plan's model on the CPU, which is built only if a photo has faces to choose among."""
    network = functools.cache(lambda: Network(plan))
    return lambda crops: network().embed(crops)


def choosing_model(plan: Plan) -> Embed | None:
    """The model that chooses among faces in ``eval``. The run's own sets keep the faces that it chose."""
    values, data = plan.checkpoint.values if plan.checkpoint else {}, plan.config["data"]
    is_own = all(data[key] in (None, values.get(f"data.{key}")) for key in _SETS)
    return None if is_own or plan.command == "train" else lazy_model(plan)


def preview_sources(plan: Plan, root: Path) -> Iterator[Source]:
    """The images for ``preview``. Of photos, the model is shown the face."""
    sources = labelled_sources(plan, root)
    first = list(itertools.islice(sources, SAMPLE))
    files = ImageFiles(root, ((path, "") for path, _, _ in first if Path(path).is_file()))
    are_photos = len(files) and alignment_of(plan).applies_to(files)
    for path, name, read in itertools.chain(first, sources):
        yield path, name, functools.partial(_original_or_face, path) if are_photos else read


def _original_or_face(path: str, size: tuple[int, int], fit: Fit) -> np.ndarray:
    is_original = (size, fit) == (ORIGINAL_SIZE, "pad")
    return decode_image(path, size, fit) if is_original else prominent_face(encode_image(path), size)


@dataclass
class Photos:
    """Each set is judged once, by the first of its files that is given. Its parts then follow it.

    Attributes:
        embed: The model that chooses among a photo's faces, if there is one.
        skip: Is told the paths of unreadable photos, with the reasons.
        max_warnings: How many photos without a face the log names.
        faceless: The paths of all of them so far.
    """

    alignment: Alignment
    workers: Callable[[], int]
    embed: Embed | None = None
    skip: Callable[[dict[str, str]], None] | None = None
    max_warnings: float = _MAX_WARNINGS
    faceless: dict[str, None] = field(default_factory=dict)
    _kinds: dict[Path, Kind | None] = field(default_factory=dict)

    def judge_root(self, files: ImageFiles, *, training: bool, is_on_record: bool = False) -> None:
        """Judge the set before it is split. A training set's kind is the model's, which the others go by."""
        known = self.alignment.trained_on if is_on_record and self.alignment.align == "auto" else None
        kind = self._kinds[files.packed_in or files.folder] = known or self.alignment.kind_of(files)
        if training:
            self.alignment = replace(self.alignment, trained_on=kind or self.alignment.trained_on)

    def are_in(self, files: ImageFiles) -> bool:
        """Whether ``files`` are photos to align."""
        if (source := files.packed_in or files.folder) not in self._kinds:
            self._kinds[source] = self.alignment.kind_of(files)
        return self._kinds[source] == "photos"

    def align(self, files: ImageFiles) -> AlignedFiles:
        """Find and choose the faces. Photos without one are left out, and so are unreadable ones."""
        aligned = find_and_choose(files, self.workers(), self.alignment.size, self.embed)
        if self.skip:
            self.skip({str(files.folder / name): why for name, why in aligned.unreadable.items()})
        if len(aligned.faceless) > len(aligned):
            raise UserError(
                f"No face was found in {len(aligned.faceless):,} of {len(files):,} images in {files.folder}, "
                f"such as {aligned.faceless[0]}.\nRemove those, or add data.align=false to align none."
            )
        paths = (str(files.folder / name) for name in aligned.faceless)
        new = [path for path in paths if path not in self.faceless]
        for path in new:
            self.faceless[path] = None
            if len(self.faceless) <= self.max_warnings:
                log.warning("Skipping %s: %s.", path, NO_FACE)
        if new and len(self.faceless) > self.max_warnings:
            log.warning("%s photos without a face are left out.", f"{len(self.faceless):,}")
        return aligned

    def loading(self, load: Load) -> Load:
        """As ``load``, but of photos it loads the faces."""

        def load_faces(files: ImageFiles) -> tuple[ImageSet, list[int]]:
            if not self.are_in(files):
                return load(files)
            images, kept = load(aligned := self.align(files))
            return images, aligned.indices[kept].tolist()

        return load_faces

    def save(self, folder: Path) -> None:
        """List the photos without a face, if there are any."""
        if self.faceless:
            with atomic_write(folder / FACELESS) as file:
                file.write(to_csv(("file",), [(path,) for path in self.faceless]))
