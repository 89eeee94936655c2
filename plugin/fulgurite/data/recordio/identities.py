"""InsightFace's layout: key 0 says where the identity records start, and each gives its images' keys.

Those keys are float32, which rounds them in Glint360K, and a merged set may give a person several identity
records. So they only say where to look: a label always comes from the header of an image.
"""

import numpy as np

from .errors import DamagedRecordError
from .frames import FRAME, HEADER, MAX_LABEL, unpack
from .headers import Headers, Kind

IDENTITY_BYTES = FRAME.size + HEADER.size + 8
_MAX_KEY = 2**30


def end_of_images(headers: Headers, keys: np.ndarray) -> int | None:
    """The lowest key that the first identity record may have. None in im2rec's layout."""
    if keys[first := int(keys.argmin())]:
        return None
    try:
        record = unpack(headers.bytes_at(first))
    except DamagedRecordError:
        return None
    if record.image or record.label_count < 2 or not 1 < record.label < _MAX_KEY:
        return None
    return int(record.label) - int(_rounding_error(np.array(record.label)))


def read_around_identities(headers: Headers, keys: np.ndarray, order: np.ndarray, end: int) -> None:
    """Read the headers at both ends of each identity, and label the images between two that agree.

    If any that were read, earlier ones too, show a change of label within an identity, all are read.

    Args:
        headers: Those of all records, in the file's order.
        keys: Their keys.
        order: What sorts the keys.
        end: From ``end_of_images``.
    """
    headers.read((keys >= end) | (headers.lengths <= IDENTITY_BYTES))
    bounds = np.unique(np.append(_spans(headers), [1, end]))
    slack, places = _rounding_error(bounds), np.searchsorted(keys[order], bounds)
    near = np.zeros(len(keys), bool)
    for step in range(-1 - slack.max(), 1 + slack.max()):
        near[order[(places + step)[(-1 - slack <= step) & (step <= slack)].clip(0, len(keys) - 1)]] = True
    near[order[[0, -1]]] = True
    headers.read(near)

    read = np.flatnonzero(headers.kinds[order] != Kind.UNREAD)
    labels = np.where(headers.kinds[order[read]] == Kind.IMAGE, headers.labels[order[read]], np.nan)
    steps, gaps = np.diff(labels), np.diff(read)
    if ((np.abs(steps) > 0) & (gaps > 1)).any():
        headers.read()
        return
    between = np.full(len(keys), np.nan, np.float32)
    between[order[:-1]] = np.repeat(np.where(steps == 0, labels[:-1], np.nan), gaps)
    headers.read(np.isnan(between))
    unread = headers.kinds == Kind.UNREAD
    headers.labels[unread] = between[unread]


def mixed_identities(headers: Headers, keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The keys of the images whose label is not that of the one before, in the same identity."""
    images = order[(headers.kinds == Kind.IMAGE)[order]]
    changes = np.flatnonzero(np.diff(headers.labels[images]))
    before, after = keys[images[changes]], keys[images[changes + 1]]
    spans = _spans(headers)
    if not len(spans):
        return after[:0]
    spans = spans[spans[:, 0].argsort()]
    first, stop = (spans + _rounding_error(spans) * [1, -1]).T
    identity = np.searchsorted(first, before, side="right") - 1
    return after[(identity >= 0) & (after < stop[identity])]


def _spans(headers: Headers) -> np.ndarray:
    """Each identity's first key and the one after its last, int64 ``[M, 2]``."""
    spans = np.concatenate(headers.spans)
    return spans[((spans >= 0) & (spans < _MAX_KEY)).all(1)].astype(np.int64)


def _rounding_error(keys: np.ndarray) -> np.ndarray:
    """How far the true keys can be from these, which were float32."""
    return np.where(keys >= MAX_LABEL, np.spacing(keys.astype(np.float32)) // 2, 0).astype(np.int64)
