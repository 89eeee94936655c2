"""Writes one small set in each form. A photo's objects are (class, box or None)."""

import json
from pathlib import Path

from PIL import Image

from fulgurite.recipes.checkpoints.checkpoint import Checkpoint
from fulgurite.recipes.wsddn.annotations.collection import read_collection

BOX = (3, 2, 21, 17)
SIZE = (23, 41)
TRAIN = {"a": [("cat", BOX), ("traffic light", BOX)], "b": [("dog", BOX)], "c": [], "d": [("cat", BOX)]}
VAL = {"e": [("dog", BOX)], "f": []}
CLASSES = ["cat", "dog", "traffic light"]


def herd(count, box=BOX):
    """Cats, dogs, both and neither in turn."""
    kinds = [["cat"], ["dog"], ["cat", "dog"], []]
    return {f"p{i:03d}": [(name, box) for name in kinds[i % 4]] for i in range(count)}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_images(folder, stems, size=SIZE):
    for stem in stems:
        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size[::-1]).save(folder / f"{stem}.jpg", comment=ascii(folder / stem))  # no copies
    return folder


def xml(objects, size=SIZE, extra=""):
    parts = [f"<annotation>{extra}<size><width>{size[1]}</width><height>{size[0]}</height></size>"]
    for name, box in objects:
        corners = zip(("xmin", "ymin", "xmax", "ymax"), box or (), (1, 1, 0, 0), strict=False)
        bndbox = "".join(f"<{key}>{value + first}</{key}>" for key, value, first in corners)
        parts.append(f"<object><name>{name}</name>{(box and f'<bndbox>{bndbox}</bndbox>') or ''}</object>")
    return "\n".join([*parts, "</annotation>"])


def write_beside(folder, photos):
    for stem, objects in photos.items():
        write(folder / f"{stem}.xml", xml(objects))
    return write_images(folder, photos)


def write_voc(folder, **splits):
    for split, photos in splits.items():
        write(folder / "ImageSets" / "Main" / f"{split}.txt", "\n".join(photos))
        write_images(folder / "JPEGImages", photos)
        for stem, objects in photos.items():
            write(folder / "Annotations" / f"{stem}.xml", xml(objects))
    return folder


def coco(photos):
    ids = {"traffic light": 10, "cat": 17, "dog": 18}
    return {
        "images": [
            {"id": i, "file_name": f"{stem}.jpg", "height": SIZE[0], "width": SIZE[1]}
            for i, stem in enumerate(photos)
        ],
        "annotations": [
            {"image_id": i, "category_id": ids[name]}
            | ({"bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]]} if box else {})
            for i, objects in enumerate(photos.values())
            for name, box in objects
        ],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
    }


def write_coco(file, images, photos, content=None):
    write_images(images, photos)
    return write(file, json.dumps(content or coco(photos), indent=1))


def write_csv(file, images, photos):
    write_images(images, photos)
    rows = [f"{stem}.jpg,{';'.join(name for name, _ in objects)}" for stem, objects in photos.items()]
    return write(file, "\n".join(["file,tags", *rows]))


def settings(root, **data):
    usual = {"val_root": None, "holdout": 0.2, "negative_tags": ["empty", "none"]}
    return usual | {key: str(v) if isinstance(v, Path) else v for key, v in (data | {"root": root}).items()}


def read(root, *, command="train", checkpoint=None, seed=0, **data):
    return read_collection(settings(root, **data), seed, checkpoint, command=command)


def run_on(root, folder, seed=0, **data):
    """The set, and the checkpoint of a run on it in ``folder``."""
    found = read(root, seed=seed, **data)
    folder.mkdir()
    found.save(folder)
    values = {f"data.{key}": value for key, value in settings(root, **data).items()} | {"seed": seed}
    return found, Checkpoint(folder / "checkpoints" / "last.ckpt", "wsddn", found.class_names, {}, values, {})


def tags(found, photos):
    return {photo.path.stem: [found.class_names[tag] for tag in photo.tags] for photo in photos}


def expected(photos):
    return {stem: sorted({name for name, _ in objects}) for stem, objects in photos.items()}


def names(photos):
    return [photo.name for photo in photos]
