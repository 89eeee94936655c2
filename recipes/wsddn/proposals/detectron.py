"""Read Detectron's and Detectron2's proposal pickles."""

import functools
from pathlib import Path
from typing import Any

from ...data.safe_pickle import load_pickle
from .entries import Boxes, Entry, as_boxes, key_text, reading

_CORNERS, _CORNER_AND_SIZE = 0, 1  # Detectron2's bbox_mode


def read_detectron(file: Path) -> list[Entry]:
    content = load_pickle(file)
    found = {key_text(key): value for key, value in content.items()} if isinstance(content, dict) else {}
    boxes, ids = found.get("boxes"), found.get("ids", found.get("indexes"))
    if boxes is None or ids is None:
        raise ValueError("it is not a dict with boxes, and with ids or indexes")
    scores = found.get("objectness_logits", found.get("scores"))
    scores = [None] * len(ids) if scores is None or len(scores) == 0 else scores
    for name, values in (("boxes", boxes), ("scores", scores)):
        if len(values) != len(ids):
            raise ValueError(f"it names {len(ids):,} images but has {name} for {len(values):,}")
    if (mode := found.get("bbox_mode", _CORNERS)) not in (_CORNERS, _CORNER_AND_SIZE):
        raise ValueError("its bbox_mode is neither 0 (corners) nor 1 (corner and size), in pixels")
    return [
        Entry(key, file, functools.partial(_convert, file, key, mode, *values))
        for key, *values in zip(map(key_text, ids), boxes, scores, strict=True)
    ]


def _convert(file: Path, key: str, mode: int, corners: Any, scores: Any) -> Boxes:
    with reading(file, f"image {key}"):
        boxes = as_boxes(corners, scores)
    if mode == _CORNER_AND_SIZE:
        boxes.corners[:, 2:] += boxes.corners[:, :2]
    elif (boxes.corners == boxes.corners.round()).all():  # pixel indices, though often stored as floats
        boxes.corners[:, 2:] += 1
    return boxes
