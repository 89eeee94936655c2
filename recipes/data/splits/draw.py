"""Draw a hold-out for validation: by image, by identity or by group.

Each function gives the mask ``[N]`` of the held-out images, and the same one for the same seed in every
release. ``choose_*`` look only at labels. ``draw_*`` also avoid copies, and what the weights have learnt.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ...errors import UserError
from ..sources.files import ImageFiles
from ..sources.tag_list import tags_of
from ..tables.spellings import fold
from .digests import count_classes, first_copies, rank_in_class
from .holdout import restore_identities
from .overlap import HashedImages, Overlap

_MAX_RECORDS = 100_000  # about; each is named in split.json
_MAX_IDENTITIES, _MAX_IDENTITY_IMAGES = 1000, 20_000


def choose_images(labels: np.ndarray, share: float, seed: int, free: np.ndarray | None = None) -> np.ndarray:
    """Hold out about ``share`` of each class: at least one image, but never its last.

    With the mask ``free``, only those are taken, as far as they go.
    """
    _check_share(share)
    sizes, free = np.bincount(labels), np.ones(len(labels), bool) if free is None else free
    quota = np.minimum(np.maximum(1, np.rint(share * sizes)), sizes - 1)
    order = np.lexsort((np.random.default_rng(seed).permutation(len(labels)), ~free, labels))
    return free & (rank_in_class(labels, order) < quota[labels])


def draw_images(whole: HashedImages, share: float, seed: int, trained: np.ndarray) -> np.ndarray:
    """Hold out images other than the ``trained`` ones if there are any.

    Copies count as one image. One that lies in several classes has no right answer, and stays in training.
    """
    _check_share(share)
    files, labels = whole.files, whole.files.labels
    if files.names_are_indices:
        share = min(share, _MAX_RECORDS / len(files))
    distinct = first_copies(whole.digests, labels) & (count_classes(whole.digests, labels) == 1)
    held = np.zeros(len(files), bool)
    for free in (~trained[distinct], None):
        held[distinct] = choose_images(labels[distinct], share, seed, free)
        if held.any():
            return held
    raise UserError(
        f"No class in {files.folder} has two images of its own that differ, so none can be held out.\n"
        "Add images, or set data.val_root."
    )


def draw_tagged(whole: HashedImages, share: float, seed: int) -> np.ndarray:
    """As ``draw_images``, where an image has any number of classes."""
    files, digests = whole.files, whole.digests
    distinct = first_copies(digests, files.labels) & (count_classes(digests, files.labels) == 1)
    combinations = [frozenset(tags_of(name)) for name in files.class_names]
    tags, held = [combinations[label] for label in files.labels[distinct]], np.zeros(len(files), bool)
    held[distinct] = choose_groups(tags, [None] * len(tags), share, seed)
    if not held.any():
        raise UserError(
            f"Each image in {files.folder} is the last of some class, so none can be held out.\n"
            "Add images, or set data.val_root."
        )
    return held


def choose_identities(files: ImageFiles, share: float, seed: int) -> np.ndarray:
    """Hold out about ``share`` of the identities, and of a large set about 1,000, or 20,000 images.

    Those with one image and those with several are drawn apart, so that there are always same pairs.
    """
    _check_share(share)
    sizes = np.bincount(files.labels)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    several, single = shuffled[sizes[shuffled] > 1], shuffled[sizes[shuffled] == 1]
    if len(sizes) < 4 or len(several) < 2:
        raise UserError(
            f"{files.folder} has {len(sizes)} identities, {len(several)} of them with two or more images. "
            "Holding some out for validation takes at least 4 and 2.\nAdd images, or set data.val_root."
        )
    share = min(share, _MAX_IDENTITIES / len(sizes), _MAX_IDENTITY_IMAGES / len(files))
    chosen = [*several[: max(2, round(share * len(several)))], *single[: round(share * len(single))]]
    return np.isin(files.labels, chosen[: len(sizes) - 2])


def draw_identities(whole: HashedImages, overlap: Overlap, share: float, seed: int) -> np.ndarray:
    """Hold out identities that the starting weights have not learnt, or none where those are too few.

    Those that their run held out come first, so that the people who were added since can be trained on.
    """
    trained = overlap.already_trained(whole, by_identity=True)
    if not trained.any():
        return choose_identities(whole.files, share, seed)
    _check_share(share)
    held = restore_identities(whole, overlap)
    is_new = ~trained & ~held
    held &= (np.bincount(whole.files.labels[held]) > 1).sum() >= 2
    new = whole.files.select(is_new)
    sizes = np.bincount(new.labels)
    if len(sizes) >= 4 and (sizes > 1).sum() >= 2 and (not held.any() or share * len(sizes) >= 2):
        held[is_new] = choose_identities(new, share, seed)
    return held


def choose_groups(
    tags: Sequence[frozenset[str]], groups: Sequence[str | None], share: float, seed: int
) -> np.ndarray:
    """Hold out about ``share`` of the photos and of each class, in whole groups. A photo has any ``tags``.

    The rarest classes choose first: each gets a group, and then more up to its share. A group that holds
    a class's last training photo stays. Empty photos count as a class.
    """
    _check_share(share)
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[index if group is None else fold(group)].append(index)
    units = list(members.values())
    units = [units[i] for i in np.random.default_rng(seed).permutation(len(units))]
    contents = [Counter(tag for index in unit for tag in tags[index] or [""]) for unit in units]
    totals: Counter[str] = Counter()
    holders = defaultdict(list)
    for unit, content in enumerate(contents):
        totals.update(content)
        for tag in content:
            holders[tag].append(unit)
    rarest_first = sorted(totals, key=lambda tag: (totals[tag], tag))
    taken: set[int] = set()
    held: Counter[str] = Counter()
    count, target = 0, share * len(tags)

    def take(unit: int, most: float) -> bool:
        nonlocal count
        if unit in taken or count + len(units[unit]) > most:
            return False
        if any(held[tag] + photos == totals[tag] for tag, photos in contents[unit].items()):
            return False
        taken.add(unit)
        held.update(contents[unit])
        count += len(units[unit])
        return True

    for tag in rarest_first:
        if not held[tag] and not any(take(unit, target) for unit in holders[tag]):
            most = (target + len(tags)) / 2 if taken else len(tags)  # past the share, but not without end
            any(take(unit, most) for unit in sorted(holders[tag], key=lambda unit: len(units[unit])))
    for tag in rarest_first:
        for unit in holders[tag]:
            if all(held[each] + n / 2 <= share * totals[each] for each, n in contents[unit].items()):
                take(unit, target + len(units[unit]) / 2)
    for unit in range(len(units)):
        take(unit, target + len(units[unit]) / 2)
    mask = np.zeros(len(tags), bool)
    mask[[index for unit in taken for index in units[unit]]] = True
    return mask


def _check_share(share: float) -> None:
    if not isinstance(share, float) or not 0 < share < 1:
        raise UserError(f"data.holdout is {share!r}. Give a share between 0 and 1, or set data.val_root.")
