"""Read ``.mat`` proposals: a file a split (selective search, EdgeBoxes) or an image (MCG, Fast R-CNN)."""

import functools
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from .entries import Boxes, Entry, as_boxes, key_text, reading

_BOXES = ("bboxes", "boxes")
_SCORES = ("boxScores", "bboxes_scores", "scores")
_CONTENT = re.compile(r"(^|[-_. ])(b?boxes|proposals)$", re.IGNORECASE)


def read_mat_files(files: list[Path], folder: Path) -> list[Entry]:
    """The entries of ``.mat`` files below ``folder``. The first tells whether each is a split or an image."""
    first = _variables(files[0])
    if "images" not in first:
        source = folder if len(files) > 1 else files[0]
        _of_image(files[0], first)
        keys = [file.relative_to(folder).with_suffix("").as_posix() for file in files]
        loads = [functools.partial(_of_image, file) for file in files]
        entries = [
            Entry(key, source, load, "yxyx", unnamed=bool(_CONTENT.fullmatch(key)))
            for key, load in zip(keys, loads, strict=True)
        ]
        if all(_CONTENT.search(key) and not _CONTENT.fullmatch(key) for key in keys):  # as 000004_boxes.mat
            entries += [
                Entry(_CONTENT.sub("", key), source, functools.partial(load, origin=0))
                for key, load in zip(keys, loads, strict=True)
            ]
        return entries
    entries = _of_split(files[0], first)
    for file in files[1:]:
        entries += _of_split(file, _variables(file))
    return entries


def _variables(file: Path) -> dict[str, Any]:
    """``boxes``, and ``scores`` and ``images`` if the file has them."""
    from pymatreader import read_mat

    with reading(file), warnings.catch_warnings(action="ignore"):  # about MATLAB's own classes
        found = read_mat(file, variable_names=[*_BOXES, *_SCORES, "images"])
        if not any(name in found for name in _BOXES):
            raise ValueError("it has no variable called boxes or bboxes")
    for name, spellings in (("boxes", _BOXES), ("scores", _SCORES)):
        found[name] = next((found[spelling] for spelling in spellings if spelling in found), None)
    return found


def _of_split(file: Path, found: dict[str, Any]) -> list[Entry]:
    with reading(file):
        if found.get("images") is None:
            raise ValueError("it needs a variable called images: a cell array of names in single quotes")
        keys = [key_text(name) for name in np.ravel(found["images"])]
        boxes, scores = found["boxes"], found["scores"]
        if len(keys) == 1 and not isinstance(boxes, list):  # the reader unwraps a lone cell
            boxes, scores = [boxes], [scores]
        scores = [None] * len(keys) if scores is None else scores
        for name, cells in (("boxes", boxes), ("scores", scores)):
            if len(cells) != len(keys):
                raise ValueError(f"it names {len(keys):,} images but has {len(cells):,} cells of {name}")
    return [
        Entry(key, file, functools.partial(_convert, file, f"image {key}", *cells), "yxyx")
        for key, *cells in zip(keys, boxes, scores, strict=True)
    ]


def _of_image(file: Path, found: dict[str, Any] | None = None, origin: int = 1) -> Boxes:
    found = found or _variables(file)
    if isinstance(found["boxes"], list):
        with reading(file):
            raise ValueError("it has a cell of boxes an image, but no variable called images that names them")
    return _convert(file, "", found["boxes"], found["scores"], origin)


def _convert(file: Path, place: str, corners: Any, scores: Any, origin: int = 1) -> Boxes:
    """Convert to 0-based corners. ``origin`` is the first pixel's number, unless the file shows it is 0."""
    with reading(file, place):
        if np.shape(corners) == (2,) and 0 in corners:  # version 7.3 stores an empty matrix as its shape
            corners = []
        boxes = as_boxes(corners, scores)
    if origin == 0 or (not place and (boxes.corners[:, :2] == 0).any()):
        boxes.corners[:, 2:] += 1
    else:
        boxes.corners[:, :2] -= 1
    return boxes
