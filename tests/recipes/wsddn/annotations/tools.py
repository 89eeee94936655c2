"""Writes the sets of ``sets.py`` as annotation tools export them, without their photos."""

import json
from xml.sax.saxutils import quoteattr

from .sets import SIZE, coco, write, xml

ORDER = ["traffic light", "dog", "cat"]  # not the sorted one


def shares(box, size=SIZE):
    return [value / side for value, side in zip(box, size[::-1] * 2, strict=True)]


def yolo_rows(objects, order=ORDER):
    rows = []
    for name, box in objects:
        x1, y1, x2, y2 = shares(box)
        rows.append(f"{order.index(name)} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n")
    return "".join(rows)


def write_labels(folder, photos, order=ORDER):
    """An empty scene gets no file."""
    for stem, objects in photos.items():
        if objects:
            write(folder / f"{stem}.txt", yolo_rows(objects, order))
    return folder


def write_names(file):
    return write(file, "\n".join(ORDER) + "\n")


def write_yaml(folder, text=""):
    return write(folder / "data.yaml", f"{text}\nnames: {ORDER}\n")


def labelme(stem, shapes, size=SIZE, **more):
    content = {"flags": {}, "shapes": shapes, "imagePath": f"{stem.rpartition('/')[2]}.jpg"}
    return json.dumps(content | {"imageHeight": size[0], "imageWidth": size[1]} | more)


def write_labelme(folder, photos, size=SIZE):
    for stem, objects in photos.items():
        shapes = [{"label": n, "shape_type": "rectangle", "points": [b[2:], b[:2]]} for n, b in objects]
        write(folder / f"{stem}.json", labelme(stem, shapes, size))
    return folder


def cvat_image(stem, shapes, size=SIZE, more=""):
    return (
        f'<image name={quoteattr(f"{stem}.jpg")} width="{size[1]}" height="{size[0]}" {more}>{shapes}</image>'
    )


def cvat_boxes(objects):
    return "".join('<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(n, *b) for n, b in objects)


def cvat(images):
    return f"<annotations><version>1.1</version><meta/>{''.join(images)}</annotations>"


def write_cvat(file, photos, size=SIZE):
    return write(file, cvat(cvat_image(stem, cvat_boxes(objects), size) for stem, objects in photos.items()))


def region(size=SIZE, **value):
    return {"from_name": "label", "original_height": size[0], "original_width": size[1], "value": value}


def rectangle(name, box, size=SIZE):
    x1, y1, x2, y2 = (100 * share for share in shares(box, size))
    return region(size, x=x1, y=y1, width=x2 - x1, height=y2 - y1, rotation=0, rectanglelabels=[name])


def task(url, results, key="annotations"):
    return {"data": {"image": url}, key: [{"result": results}]}


def write_tasks(file, photos, size=SIZE, url="/data/upload/3/0a1b2c3d-{}.jpg", key="annotations"):
    tasks = [task(url.format(s), [rectangle(*each, size) for each in photos[s]], key) for s in photos]
    return write(file, json.dumps(tasks))


def write_xml(folder, photos, size=SIZE):
    for stem, objects in photos.items():
        write(folder / f"{stem}.xml", xml(objects, size))
    return folder


def write_box_table(file, photos, size=SIZE):
    rows = [
        f"{stem}.jpg,{size[1]},{size[0]},{name},{x1 + 1},{y1 + 1},{x2},{y2}"
        for stem, objects in photos.items()
        for name, (x1, y1, x2, y2) in objects
    ]
    return write(file, "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows]))


EXPORTS = {  # each writes into a folder, and gives the path that a user would name
    "voc": write_xml,
    "coco": lambda f, photos: write(f / "result.json", json.dumps(coco(photos))),
    "yolo": lambda f, photos: write_names(write_labels(f / "labels", photos).parent / "classes.txt").parent,
    "yaml": lambda f, photos: write_yaml(
        write_labels(f / "labels/train", photos).parents[1], "train: images/train"
    ),
    "labelme": write_labelme,
    "cvat": lambda f, photos: write_cvat(f / "annotations.xml", photos),
    "label studio": lambda f, photos: write_tasks(f / "project-1.json", photos),
    "csv": lambda f, photos: write_box_table(f / "boxes.csv", photos),
}


def objects(found, photos, kind="truth"):
    """In the form of ``sets.TRAIN``, for the photos that have that ``kind`` of boxes."""
    return {
        photo.path.stem: [
            (found.class_names[label], tuple(round(value, 2) for value in box))
            for label, box in zip(boxes.labels.tolist(), boxes.boxes.tolist(), strict=True)
        ]
        for photo in photos
        if (boxes := getattr(photo, kind))
    }
