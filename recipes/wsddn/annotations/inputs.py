"""Read the photos that ``predict``, ``propose`` and ``preview`` are given, with their tags if any."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fulgurite.data.images.decode import UnreadableImageError, upright_size

from ...data.loading.parallel import map_images
from ...data.sources.image_names import NoImagesError
from ...data.sources.layouts import existing_path
from ...data.sources.listing import files_below
from ...data.tables.cells import is_image
from ...errors import UnlabelledError, UserError
from ..photos import Photo
from .classes import drop_negatives, number_classes
from .entries import Entry, Listing, Problems, ReadOptions
from .formats.discovery import find_source
from .formats.loose_files import read_loose_files
from .matching import Matcher

log = logging.getLogger(__name__)


def read_input(
    path: Path,
    *,
    tags: Path | None = None,
    class_names: Sequence[str] = (),
    negative_tags: object = (),
    limit: int | None = None,
) -> list[Photo]:
    """One image, or those at any depth in a folder. Unreadable ones are skipped with a warning.

    Args:
        tags: Annotations in any form. The photos that they name get their tags, and the others are left out.
        class_names: The model's.
        limit: Open only the first so many.
    """
    path = existing_path(str(path), "input")
    folder = path if path.is_dir() else path.parent
    names = list(filter(is_image, files_below(path))) if path.is_dir() else [path.name]
    entries = [Entry(folder, name, name, str(folder / name), []) for name in names]
    labels = {}
    if entries and tags is not None:
        listing = _tagged(entries, existing_path(str(tags), "tags"))
        entries = listing.entries
        drop_negatives([listing], negative_tags)
        labels = number_classes([listing], class_names, "the checkpoint", Problems())
    photos, entries = [], entries[:limit]
    sizes = map_images(upright_size, [entry.path for entry in entries], 0, "Opening photos")
    for entry, size in zip(entries, sizes, strict=True):
        if isinstance(size, UnreadableImageError):
            log.warning("Skipping %s: %s.", entry.path, size)
        else:
            present = tuple(sorted({labels[tag] for tag in entry.tags}))
            photos.append(Photo(entry.path, entry.name, entry.id, size, present))
    if not photos:
        raise UserError(f"{path} gives no readable image. Give a photo, or a folder of them.")
    return photos


def _tagged(entries: list[Entry], tags: Path) -> Listing:
    """Annotations mean the photos beside them. Only if the input has none of those is it a copy."""
    files = [entry.path.resolve() for entry in entries]
    for images_first in (False, True):
        listings = _annotated(tags, ReadOptions(Problems(), entries[0].folder, images_first))
        known = {e.path.resolve(): e for listing in listings for e in listing.entries if not e.not_found}
        pairs = [(entry, known[file]) for entry, file in zip(entries, files, strict=True) if file in known]
        if pairs:
            break
    else:
        pairs = _by_name(entries, tags)
    if not pairs:
        raise UserError(f"{tags} names none of the images, such as {entries[0].path}. Give their own tags.")
    named = {entry for entry, _ in pairs}
    if others := [entry.name for entry in entries if entry not in named]:
        log.warning("Leaving out %d images that %s does not name, such as %s.", len(others), tags, others[0])
    own_ids = len({said.id for _, said in pairs}) == len(pairs)  # two splits may both count from 0
    for entry, said in pairs:
        entry.place, entry.annotations = said.place, said.annotations
        if own_ids and said.id != said.name:
            entry.id = said.id
    tagged = [entry for entry, _ in pairs]
    return Listing(tags, tagged, of_folders=bool(listings) and all(each.of_folders for each in listings))


def _by_name(entries: list[Entry], tags: Path) -> list[tuple[Entry, Entry]]:
    """For a tool's export that has copies of the photos, under names of its own."""
    matcher, known = Matcher(entries), {}
    for said in (entry for listing in read_loose_files(tags, Problems()) for entry in listing.entries):
        if len(found := matcher.match(said)) == 1:
            known[found[0]] = said
    return [(entry, known[entry]) for entry in entries if entry in known]


def _annotated(tags: Path, options: ReadOptions) -> list[Listing]:
    """Every split's entries. A split may lack its tags or its images."""
    listings = []
    with suppress(NoImagesError):
        source = find_source(tags, options)
        if source.whole:
            return [source.whole()]
        for read in source.splits.values():
            with suppress(NoImagesError, UnlabelledError):
                listings.append(read())
    return listings
