"""Make the proposals that the user's cache lacks, and keep them there photo by photo."""

import hashlib
import logging
import os
import random
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Protocol

import numpy as np

from fulgurite.cache import UserCache
from fulgurite.data.images.decode import UnreadableImageError

from ..photos import Photo

log = logging.getLogger(__name__)

_CACHE = "proposals/v1"  # the version of the files and of the methods themselves

Made = np.ndarray | UnreadableImageError
Cached = Callable[[Photo], np.ndarray | None]
Keep = Callable[[Photo, np.ndarray], None]


class Method(Protocol):
    """A way to make proposals.

    Attributes:
        name: For messages.
        settings: Differs whenever the boxes would.
    """

    name: str
    settings: str

    def prepare(self) -> None:
        """Load what it needs, or raise ``UserError``."""

    def propose(self, photos: Sequence[Photo], cached: Cached, keep: Keep) -> Generator[Made]:
        """Yield each photo's proposals in order, and ``keep`` them as soon as they are made.

        ``cached(photo)`` gives those that another process has made since.
        """


def make_proposals(photos: Sequence[Photo], method: Method) -> tuple[list[np.ndarray], dict[int, str]]:
    """Take each photo's boxes from the cache, or make and cache them.

    Returns:
        ``[R, 4]`` a photo, or ``[R, 5]`` with a confidence; and by index, why those without are unreadable.
    """
    cache = UserCache(_CACHE, "proposals")
    found, waiting, names, unreadable = [np.zeros((0, 4), np.int32)] * len(photos), [], {}, {}
    for index, photo in enumerate(photos):
        try:
            names[photo] = _cache_name(photo, method.settings)
        except OSError as error:
            unreadable[index] = error.strerror or str(error)
            continue
        if (boxes := cache.load(names[photo])) is None:
            waiting.append(index)
        else:
            found[index] = boxes
    if not waiting:
        log.info("Proposals: %s, kept from an earlier run in %s.", method.name, cache.folder)
        return found, unreadable
    method.prepare()  # fails before the work is announced
    done = len(photos) - len(waiting)
    log.info(
        "Proposals: %s on %s photos%s. They are kept in %s, so a stopped run continues.",
        *(method.name, f"{len(waiting):,}", f" ({done:,} more are done)" if done else "", cache.folder),
    )
    # Processes that run at once go in different orders, and so find each other's results in the cache.
    random.SystemRandom().shuffle(waiting)
    made = method.propose(
        [photos[index] for index in waiting],
        lambda photo: cache.load(names[photo]),
        lambda photo, boxes: cache.save(names[photo], boxes),
    )
    with closing(made):
        for index, result in zip(waiting, made, strict=True):
            if isinstance(result, UnreadableImageError):
                unreadable[index] = str(result)
            else:
                found[index] = result
    return found, unreadable


def _cache_name(photo: Photo, settings: str) -> str:
    """A hash of the file's path, length and time of change, and of the settings. Raises ``OSError``."""
    status = photo.path.stat()
    facts = f"\0{status.st_size} {status.st_mtime_ns} {settings}"
    digest = hashlib.sha256(os.fsencode(photo.path.resolve()) + os.fsencode(facts)).hexdigest()
    return f"{digest[:2]}/{digest[2:32]}.npy"
