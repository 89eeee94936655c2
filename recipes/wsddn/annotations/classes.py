"""Turn the tags as they are written into numbered classes."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...data.tables.spellings import fold, match_classes, merge_spellings
from ...errors import UserError, did_you_mean, quote_some
from ..photos import Photo
from .entries import Listing, Problems

log = logging.getLogger(__name__)

_PLACEHOLDERS = {"-", "--", "?", "n/a", "#n/a", "na", "nan", "null"}


def drop_negatives(listings: Sequence[Listing], negative_tags: object) -> None:
    """Remove the tags that mean no object, from the entries and the declared classes."""
    given = negative_tags if isinstance(negative_tags, list | tuple) else [negative_tags]
    negative = {fold(str(tag)) for tag in given if tag is not None}
    found: Counter[str] = Counter()
    for listing in listings:
        listing.categories = {name: i for name, i in listing.categories.items() if fold(name) not in negative}
        for entry in listing.entries:
            if tags := negative.intersection(map(fold, entry.tags)):
                found.update(tags)
                entry.annotations = [each for each in entry.annotations if fold(each.name) not in negative]
    if found:
        counts = ", ".join(f"{tag!r} ({count:,} photos)" for tag, count in sorted(found.items()))
        log.info("These tags mean no object, as data.negative_tags says: %s.", counts)


def _unify_spellings(listing: Listing, known: Sequence[str], problems: Problems) -> set[str]:
    """Give each tag its class's one spelling, that of ``known`` if it is among them. Returns the classes."""
    counts = Counter(tag for entry in listing.entries for tag in entry.tags)
    counts.update(list(listing.categories))
    names = {tag: tag for tag in counts}
    try:
        if not listing.of_folders:
            names = merge_spellings(counts, listing.source, known)
        names = {tag: " ".join(name.split()) for tag, name in names.items()}
        own = sorted(set(names.values()))
        places = dict(zip(own, match_classes(own, known, listing.source), strict=True))
        names = {tag: name if (at := places[name]) is None else known[at] for tag, name in names.items()}
    except UserError as error:
        problems.refuse(str(error))
    for entry in listing.entries:
        if any(names[tag] != tag for tag in entry.tags):
            entry.annotations = [replace(each, name=names[each.name]) for each in entry.annotations]
    listing.categories = {names[name]: number for name, number in listing.categories.items()}
    return set(names.values())


def find_class_names(listing: Listing, problems: Problems) -> list[str]:
    """Each class in its commonest spelling, sorted, numbers by their value."""
    classes = _unify_spellings(listing, (), problems)
    names = {fold(name): name for name in classes}
    if not names:
        raise UserError(f"No photo in {listing.source} has a class. Tag some, or check data.negative_tags.")
    for entry in listing.entries:
        if odd := [tag for tag in entry.tags if fold(tag) in _PLACEHOLDERS]:
            problems.refuse(
                f"{entry.place} has the tag {odd[0]!r}, which could mean no object or not looked at.\n"
                "Add it to data.negative_tags, or remove such photos."
            )
            break
    if set(names) in ({"0", "1"}, {"no", "yes"}, {"false", "true"}):
        no = names[min(names)]
        problems.warn(
            f"The classes are {quote_some(sorted(names))}. "
            f"If {no} means no object, set data.negative_tags=[{no}]."
        )
    return sorted(classes, key=lambda n: (len(key) if (key := fold(n)).isdecimal() else 10**6, key, n))


def number_classes(
    listings: Sequence[Listing], names: Sequence[str], whose: str, problems: Problems
) -> dict[str, int]:
    """The label of each class. Other classes are refused, and where that only lists them, dropped."""
    labels = {name: label for label, name in enumerate(names)}
    for listing in listings:
        _unify_spellings(listing, names, problems)
    unknown: dict[str, list[str]] = {}
    for entry in (entry for listing in listings for entry in listing.entries):
        if others := set(entry.tags) - labels.keys():
            for name in sorted(others):
                place = next(each.place for each in entry.annotations if each.name == name)
                unknown.setdefault(name, []).append(place or entry.place)
            entry.annotations = [each for each in entry.annotations if each.name not in others]
    for name, (first, *more) in unknown.items():
        also = f" (as do {len(more):,} more photos)" if more else ""
        problems.refuse(
            f"{first} has the class {name!r}{also}, which {whose} lacks.{did_you_mean(name, names)}\n"
            f"Its classes are {quote_some(names)}.\n"
            "Rename this one, remove its photos, or add it to data.negative_tags to ignore it."
        )
    return labels


def category_ids(names: list[str], listings: Sequence[Listing]) -> list[int]:
    """The first listing's own ids that has any. Classes without one are numbered on from the highest."""
    own = ({n: i for n, i in each.categories.items() if i is not None} for each in listings)
    ids = next(filter(None, own), {})
    free = iter(range(start := max(ids.values(), default=0) + 1, start + len(names)))
    return [ids[name] if name in ids else next(free) for name in names]


def warn_of_unlearnable(names: list[str], train: Sequence[Photo], problems: Problems) -> None:
    counts = Counter(tag for photo in train for tag in photo.tags)
    if absent := [name for label, name in enumerate(names) if not counts[label]]:
        problems.warn(
            f"No training photo has {quote_some(absent)}, so that cannot be learned. Add photos of it."
        )
