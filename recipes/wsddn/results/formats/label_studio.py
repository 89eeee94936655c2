"""Write Label Studio's tasks, with the boxes as predictions, and the labelling config that they fit."""

from collections.abc import Mapping, Sequence
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement

from ...photos import Photo
from .common import Box, to_json, to_xml

_IMAGE, _LABEL = "image", "label"


def labelling_config(class_names: Sequence[str]) -> bytes:
    view = Element("View")
    SubElement(view, "Image", name=_IMAGE, value=f"${_IMAGE}", zoomControl="true")
    labels = SubElement(view, "RectangleLabels", name=_LABEL, toName=_IMAGE)
    for name in class_names:
        # A dollar in the value that is shown would start a variable. An alias is what gets exported.
        SubElement(
            labels, "Label", {"value": name.replace("$", "＄")} | ({"alias": name} if "$" in name else {})
        )
    return to_xml(view)


def tasks(
    images: Mapping[str, tuple[Photo, Sequence[Box]]], class_names: Sequence[str], folder: str
) -> bytes:
    """A task for each of the named ``images``, which lie in ``folder`` below Label Studio's document root."""
    entries = []
    for name, (photo, boxes) in images.items():
        regions = [_region(f"box{place}", photo, box, class_names) for place, box in enumerate(boxes, 1)]
        entries.append(
            {
                "data": {_IMAGE: f"/data/local-files/?d={quote(f'{folder}/{name}')}"},
                "predictions": [{"model_version": "model-labelled by Fulgurite", "result": regions}],
            }
        )
    return to_json(entries)


def _region(name: str, photo: Photo, box: Box, class_names: Sequence[str]) -> dict[str, object]:
    """Its top left corner and size are in percent of the photo's."""
    (height, width), (label, score, x1, y1, x2, y2) = photo.size, box
    shares = {"x": x1 / width, "y": y1 / height, "width": (x2 - x1) / width, "height": (y2 - y1) / height}
    value = {key: round(100 * share, 5) for key, share in shares.items()}
    return {
        "id": name,
        "type": "rectanglelabels",
        "from_name": _LABEL,
        "to_name": _IMAGE,
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "score": score,
        "value": value | {"rotation": 0, "rectanglelabels": [class_names[label]]},
    }
