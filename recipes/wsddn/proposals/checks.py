"""Notice proposals that were not made for these photos, from where their boxes lie."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import UserError
from ..photos import Photo
from .entries import Entry

_SLACK_PIXELS = 2
_SLACK, _DETECTOR_SLACK = 0.03, 0.15  # of a side; detectors often leave their boxes unclipped
_MANY_BOXES = 0.1  # of a photo's
_MANY_PHOTOS = 0.2
_DENSE = 100  # this many proposals come close to every edge of a photo
_REMAKE = "make new ones with: fulgurite propose data.root=PATH"


@dataclass(frozen=True, slots=True)
class Fit:
    """How one photo's boxes lie in it.

    Attributes:
        count: Of boxes.
        start: Their least x and y.
        reach: Their greatest.
        inverted: Many end before they start.
        leaves: Many leave the photo.
        leaves_swapped: Many would leave it with x and y exchanged.
    """

    photo: Photo
    entry: Entry
    count: int
    start: tuple[float, float]
    reach: tuple[float, float]
    inverted: bool
    leaves: bool
    leaves_swapped: bool

    def in_corner(self, share: float) -> bool:
        """Whether all boxes end within this share of the width and of the height."""
        return self.reach[0] < share * self.photo.size[1] and self.reach[1] < share * self.photo.size[0]

    def at_origin(self) -> bool:
        return self.start[0] < 0.1 * self.photo.size[1] and self.start[1] < 0.1 * self.photo.size[0]

    def resized(self) -> bool:
        """Whether the file gives the photo another size. It may give that from before the EXIF turn."""
        stated = self.entry.size
        return stated is not None and not np.allclose(sorted(stated), sorted(self.photo.size), rtol=0.05)

    def __str__(self) -> str:
        (height, width), (x, y) = self.photo.size, self.reach
        return (
            f"{self.photo.name} is {width} wide and {height} high, and its boxes reach x = {x:g}, y = {y:g}"
        )


def measure(photo: Photo, entry: Entry, corners: np.ndarray) -> Fit:
    """``corners`` are finite x1, y1, x2, y2 before clipping, ``[R, 4]`` with R above 0."""
    x1, y1, x2, y2 = np.ascontiguousarray(corners.T)
    many, slack = _MANY_BOXES * len(corners), _DETECTOR_SLACK if entry.detected else _SLACK
    height, width = (side * (1 + slack) + _SLACK_PIXELS for side in photo.size)
    return Fit(
        photo,
        entry,
        count=len(corners),
        start=(float(x1.min()), float(y1.min())),
        reach=(float(x2.max()), float(y2.max())),
        inverted=bool(np.count_nonzero((x2 < x1) | (y2 < y1)) > many),
        leaves=bool(np.count_nonzero((x2 > width) | (y2 > height)) > many),
        leaves_swapped=bool(np.count_nonzero((y2 > width) | (x2 > height)) > many),
    )


def judge(fits: Sequence[Fit], order: str) -> str | None:
    """Refuse a file whose boxes, read in ``order``, do not fit many photos. Describe it if only a few."""
    source = fits[0].entry.source

    def are_many(some: list[Fit]) -> bool:
        return len(some) == len(fits) or len(some) > max(1, _MANY_PHOTOS * len(fits))

    def share(some: list[Fit]) -> str:
        return f"{len(some):,} of {len(fits):,} photos"

    if are_many(inverted := [fit for fit in fits if fit.inverted]):
        raise UserError(
            f"Many boxes in {source} end before they start, in {share(inverted)}, such as "
            f"{inverted[0].photo.name}.\nThis format holds "
            f"{'x, y, width, height' if fits[0].entry.detected else 'two corners, not a corner and a size'}. "
            f"Convert the boxes, or {_REMAKE}"
        )
    leaving = [fit for fit in fits if fit.leaves]
    swapped = [fit for fit in leaving if not fit.leaves_swapped]
    unswapped = [fit for fit in fits if fit.leaves_swapped and not fit.leaves]
    # Square photos fit either way, so they have no say.
    if len(swapped) > max(len(leaving) / 2, len(unswapped)) and (len(swapped) > 1 or are_many(swapped)):
        raise UserError(
            f"The axes in {source} seem swapped: read as {order}, its boxes leave {share(leaving)}.\n"
            f"{swapped[0]}.\nSet data.proposal_order={'yxyx' if order == 'xyxy' else 'xyxy'}. "
            f"If they were made without turning the photos as their EXIF tags say, {_REMAKE}"
        )
    if are_many(leaving):
        raise UserError(
            f"The boxes in {source} leave {share(leaving)}: they were made for another data set, or for "
            f"larger copies.\n{leaving[0]}.\nSet data.proposals to this data's proposals, or {_REMAKE}"
        )
    if are_many(resized := [fit for fit in fits if fit.resized()]):
        height, width = resized[0].entry.size or (0, 0)
        raise UserError(
            f"{source} gives {share(resized)} another size: it is of other photos, or of resized copies.\n"
            f"{resized[0]}; the file says {width} by {height}.\nScale the boxes and sizes, or {_REMAKE}"
        )
    cornered = [fit for fit in fits if fit.count >= _DENSE and fit.at_origin() and fit.in_corner(0.85)]
    if _all_in_a_corner(fits):
        cornered = list(fits)
    if are_many(cornered):
        raise UserError(
            f"The boxes in {source} cover only a corner of {share(cornered)}: they were made for reduced "
            f"copies, or for another data set.\n{cornered[0]}.\nScale them to full size, or {_REMAKE}"
        )
    if odd := leaving + cornered + resized + inverted:
        count = len({fit.photo for fit in odd})
        return f"The boxes in {source} fit {count:,} of {len(fits):,} photos badly: {odd[0]}."
    return None


def _all_in_a_corner(fits: Sequence[Fit]) -> bool:
    """A few boxes may lie anywhere in their photo, but those of a whole file do not keep to one corner."""
    enough = sum(fit.count for fit in fits) >= _DENSE and any(fit.at_origin() for fit in fits)
    return enough and all(fit.in_corner(0.7) for fit in fits)
