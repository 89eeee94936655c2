"""Check that proposals fit their photos: swapped axes, another scale, another data set."""

from collections.abc import Sequence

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


class BoxExtent:
    """How one photo's boxes lie in it. ``corners`` are finite x1, y1, x2, y2 before clipping, at least one.

    Attributes:
        inverted: Many boxes end before they start.
        leaves: Many leave the photo.
        leaves_swapped: Many would leave it with x and y exchanged.
    """

    def __init__(self, photo: Photo, entry: Entry, corners: np.ndarray) -> None:
        self.photo, self.entry, self.count = photo, entry, len(corners)
        x1, y1, x2, y2 = np.ascontiguousarray(corners.T)
        self.max_x, self.max_y = float(x2.max()), float(y2.max())
        self.at_origin = float(x1.min()) < 0.1 * photo.size[1] and float(y1.min()) < 0.1 * photo.size[0]
        many, slack = _MANY_BOXES * len(corners), _DETECTOR_SLACK if entry.detected else _SLACK
        height, width = (side * (1 + slack) + _SLACK_PIXELS for side in photo.size)
        self.inverted = np.count_nonzero((x2 < x1) | (y2 < y1)) > many
        self.leaves = np.count_nonzero((x2 > width) | (y2 > height)) > many
        self.leaves_swapped = np.count_nonzero((y2 > width) | (x2 > height)) > many

    def in_corner(self, share: float) -> bool:
        """Whether all boxes end within this share of the width and of the height."""
        return self.max_x < share * self.photo.size[1] and self.max_y < share * self.photo.size[0]

    def resized(self) -> bool:
        """Whether the file gives the photo another size. It may give that from before the EXIF turn."""
        stated = self.entry.size
        return stated is not None and not np.allclose(sorted(stated), sorted(self.photo.size), rtol=0.05)

    def __str__(self) -> str:
        name, (height, width), x, y = self.photo.name, self.photo.size, self.max_x, self.max_y
        return f"{name} is {width} wide and {height} high, and its boxes reach x = {x:g}, y = {y:g}"


def check_extents(extents: Sequence[BoxExtent], order: str) -> str | None:
    """Refuse a file whose boxes, read in ``order``, do not fit many photos. Describe it if only a few."""
    source = extents[0].entry.source

    def are_many(some: list[BoxExtent]) -> bool:
        return len(some) == len(extents) or len(some) > max(1, _MANY_PHOTOS * len(extents))

    def share(some: list[BoxExtent]) -> str:
        return f"{len(some):,} of {len(extents):,} photos"

    if are_many(inverted := [each for each in extents if each.inverted]):
        form = "x, y, width, height" if extents[0].entry.detected else "two corners, not a corner and a size"
        raise UserError(
            f"Many boxes in {source} end before they start, in {share(inverted)}, such as "
            f"{inverted[0].photo.name}.\nThis format holds "
            f"{form}. Convert the boxes, or {_REMAKE}"
        )
    leaving = [each for each in extents if each.leaves]
    swapped = [each for each in leaving if not each.leaves_swapped]
    unswapped = [each for each in extents if each.leaves_swapped and not each.leaves]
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
    if are_many(resized := [each for each in extents if each.resized()]):
        height, width = resized[0].entry.size or (0, 0)
        raise UserError(
            f"{source} gives {share(resized)} another size: it is of other photos, or of resized copies.\n"
            f"{resized[0]}; the file says {width} by {height}.\nScale the boxes and sizes, or {_REMAKE}"
        )
    if are_many(cornered := _in_a_corner(extents)):
        raise UserError(
            f"The boxes in {source} cover only a corner of {share(cornered)}: they were made for reduced "
            f"copies, or for another data set.\n{cornered[0]}.\nScale them to full size, or {_REMAKE}"
        )
    if odd := leaving + cornered + resized + inverted:
        count = len({each.photo for each in odd})
        return f"The boxes in {source} fit {count:,} of {len(extents):,} photos badly: {odd[0]}."
    return None


def _in_a_corner(extents: Sequence[BoxExtent]) -> list[BoxExtent]:
    """The photos whose boxes keep to one corner, as those made for smaller copies do."""
    enough = sum(each.count for each in extents) >= _DENSE and any(each.at_origin for each in extents)
    if enough and all(each.in_corner(0.7) for each in extents):
        return list(extents)
    return [each for each in extents if each.count >= _DENSE and each.at_origin and each.in_corner(0.85)]
