"""What the formats share: boxes within their photo, text that any parser takes, and XML."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from ...photos import Detections, Photo
from ..writers import shortest_floats

DESCRIPTION = "Model-labelled boxes, by Fulgurite. No person has checked them."
_NOT_TEXT = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class Box(NamedTuple):
    label: int
    score: float
    x1: float
    y1: float
    x2: float
    y2: float


def boxes_of(photo: Photo, found: Detections) -> Iterator[Box]:
    """Clipped to the photo and rounded to 0.01, less those of which nothing is then left."""
    corners = found.boxes.astype(np.float64).clip(0, photo.size[::-1] * 2).round(2).tolist()
    rows = zip(found.labels.tolist(), shortest_floats(found.scores), corners, strict=True)
    boxes = (Box(label, score, *box) for label, score, box in rows)
    return (box for box in boxes if box.x2 > box.x1 and box.y2 > box.y1)


def plain_text(text: str) -> str:
    """Spell out the characters that XML cannot hold, as in ``\\x1b``."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)


def add_texts(parent: ElementTree.Element, **texts: object) -> None:
    """Give ``parent`` a child with each tag and text."""
    for tag, text in texts.items():
        ElementTree.SubElement(parent, tag).text = str(text)


def to_xml(root: ElementTree.Element) -> bytes:
    """ASCII, and so right in whichever encoding it is opened."""
    ElementTree.indent(root)
    return ElementTree.tostring(root) + b"\n"


def to_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
