"""Write "CVAT for images 1.1", and the labels of a task that can take it."""

from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement

from ...photos import Photo
from .common import DESCRIPTION, Box, add_texts, to_json, to_xml


def labels(class_names: Sequence[str]) -> bytes:
    """For the Raw tab of the label editor."""
    return to_json([{"name": name, "type": "rectangle", "attributes": []} for name in class_names])


def annotations(images: Mapping[str, tuple[Photo, Sequence[Box]]], class_names: Sequence[str]) -> bytes:
    """CVAT finds an image by its name, and else by its id: the place at which it sorts the uploaded file."""
    root = Element("annotations")
    add_texts(root, version="1.1")
    task = SubElement(SubElement(root, "meta"), "task")
    add_texts(task, name=DESCRIPTION, size=len(images), mode="annotation")
    listed = SubElement(task, "labels")
    for name in class_names:
        add_texts(SubElement(listed, "label"), name=name, type="rectangle", attributes="")
    for place, name in enumerate(sorted(images)):
        photo, boxes = images[name]
        height, width = map(str, photo.size)
        image = SubElement(root, "image", id=str(place), name=name, width=width, height=height)
        for box in boxes:
            corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, box[2:]), strict=True))
            about = {"label": class_names[box.label], "source": "auto", "occluded": "0", "z_order": "0"}
            SubElement(image, "box", about | corners)
    return to_xml(root)
