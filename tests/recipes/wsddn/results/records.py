"""Photos and detections, written briefly."""

from pathlib import Path

import numpy as np
from PIL import Image

from fulgurite.data.images.decode import upright_size
from fulgurite.recipes.wsddn.photos import Detections, GroundTruth, Photo


def photo(tags=(), boxes=None, path=Path("/nowhere/a.png"), size=(60, 90)):
    """With ``boxes``, one for each tag."""
    truth = None
    if boxes is not None:
        truth = GroundTruth(np.float32(boxes).reshape(-1, 4), np.int64(tags), np.zeros(len(tags), bool))
    return Photo(path, path.name, path.name, size, tuple(tags), truth)


def detections(*rows, classes=3, cap=100):
    """From ``(label, score, box)`` rows, best first."""
    top_boxes, top_scores = np.zeros((classes, 4), np.float32), np.zeros(classes, np.float32)
    for label, score, box in reversed(rows):
        top_boxes[label], top_scores[label] = box, score
    labels, scores, boxes = ([row[part] for row in rows[:cap]] for part in range(3))
    return Detections(
        np.float32(boxes).reshape(-1, 4), np.float32(scores), np.int64(labels), top_boxes, top_scores
    )


def saved_photo(folder, name, size=(60, 90), mode="RGB", **options):
    """Black, with a white top left quarter as it is stored."""
    image = Image.new("L", size[::-1])
    image.paste(255, (0, 0, size[1] // 2, size[0] // 2))
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    image.convert(mode).save(path, **options)
    return Photo(path, name, name, upright_size(path))
