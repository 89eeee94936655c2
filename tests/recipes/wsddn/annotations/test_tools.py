"""LabelMe, CVAT and Label Studio."""

import json

import pytest

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.wsddn.annotations.inputs import read_input

from .sets import (
    BOX,
    CLASSES,
    TRAIN,
    VAL,
    expected,
    herd,
    names,
    read,
    tags,
    write,
    write_beside,
    write_images,
)
from .tools import (
    EXPORTS,
    cvat,
    cvat_boxes,
    cvat_image,
    labelme,
    objects,
    rectangle,
    region,
    task,
    write_labelme,
    write_tasks,
)

BOXED = {stem: own for stem, own in herd(12).items() if own}


@pytest.mark.parametrize("form", EXPORTS)
def test_an_export_is_a_set_a_validation_set_and_tags(form, tmp_path):
    path, photos = EXPORTS[form](tmp_path / "export", BOXED), write_images(tmp_path / "photos", BOXED)
    found = read(path, images=photos)
    assert objects(found, found.train + found.val) == BOXED
    assert [photo.tags for photo in read_input(photos, tags=path, class_names=CLASSES)] == [
        (0,),
        (1,),
        (0, 1),
    ] * 3
    write_images(tmp_path / "export" / ("images/train" if form == "yaml" else "images"), BOXED)
    if form != "voc":
        found = read(write_beside(tmp_path / "set", TRAIN), val_root=tmp_path / "export")
        assert (objects(found, found.val), found.problems) == (BOXED, [])


def test_an_export_with_renamed_copies_tags_the_originals(tmp_path):
    renamed = {f"0a1b2c3d-{stem}": own for stem, own in BOXED.items()}
    path = EXPORTS["yolo"](write_images(tmp_path / "export" / "images", renamed).parent, renamed)
    photos = read_input(write_images(tmp_path / "photos", BOXED), tags=path, class_names=CLASSES)
    assert [photo.tags for photo in photos] == [(0,), (1,), (0, 1)] * 3


@pytest.fixture
def annotated(tmp_path):
    """The tags and objects that a file gives the 41×23 photo e.jpg."""
    root = write_beside(tmp_path / "set", TRAIN)
    write_images(tmp_path / "val", "e")

    def annotated(name, text):
        found = read(root, val_root=write(tmp_path / "val" / name, text))
        return tags(found, found.val)["e"], objects(found, found.val).get("e")

    return annotated


def shape(kind, points, label="dog", group=None):
    return {"label": label, "shape_type": kind, "points": points, "group_id": group}


@pytest.mark.parametrize(
    ("shapes", "boxes"),
    [
        ([shape("rectangle", [[21, 2], [3, 17]])], [BOX]),
        ([shape("rectangle", [[3, 2], [21, 2], [21, 17], [3, 17]])], [BOX]),
        ([shape(None, [[3, 9], [21, 2], [8, 17]])], [BOX]),
        ([shape("circle", [[10, 10], [13, 6]])], [(5, 5, 15, 15)]),
        ([shape("circle", [[1, 10], [1, 19]])], [(0, 1, 10, 19)]),
        ([shape("polygon", [[3, 2], [4, 4]], group=0), shape("mask", [[9, 9], [21, 17]], group=0)], [BOX]),
        ([shape("rectangle", [[3, 2], [21, 17]], group=g) for g in (None, None, 1, 2)], [BOX] * 4),
        ([shape("rectangle", [[3, 2], [21, 17]], group=1), shape("point", [[5, 5]], "nose", 1)], [BOX]),
        ([shape("point", [[5, 5]]), shape("polygon", [[1, 1], [2, 2]], "__ignore__")], None),
        ([shape("polygon", [[3, 2], ["x", 4]])], None),
    ],
)
def test_labelme_shapes(shapes, boxes, annotated):
    text = labelme("old name", shapes, flags={"dog": True, "cat": False})
    assert annotated("e.json", text) == (["dog"], boxes and [("dog", box) for box in boxes])


def test_labelme_in_a_folder_of_its_own(tmp_path):
    for stem, own in herd(8).items():
        shapes = [shape("rectangle", [box[:2], box[2:]], name) for name, box in own]
        write(tmp_path / "json" / f"{stem}.json", labelme(stem, shapes, imagePath=f"..\\raw\\{stem}.jpg"))
    found = read(write_images(tmp_path / "raw", [*herd(8), "new"]).parent)
    assert objects(found, found.train + found.val) == herd(8)
    assert sorted(names(found.train + found.val)) == [f"{stem}.jpg" for stem in herd(8)]
    assert "no JSON file and are left out, such as raw/new.jpg" in found.problems[0]


def test_class_folders_outrank_files_beside_some_photos(tmp_path):
    write_images(tmp_path, [f"{name}/{i}" for name in ("cat", "dog") for i in range(5)])
    found = read(write_labelme(tmp_path, {"cat/1": [("cat", BOX)]}))
    assert (len(found.train + found.val), found.class_names) == (10, ["cat", "dog"])


@pytest.mark.parametrize(
    ("shapes", "box"),
    [
        (
            '<box label="dog" xtl="4" ytl="8" xbr="16" ybr="12" rotation="90"/><tag label="dog"/>',
            (8, 4, 12, 16),
        ),
        ('<box label="dog" xtl="5" ytl="5" xbr="15" ybr="15" rotation="45"/>', (2.93, 2.93, 17.07, 17.07)),
        ('<polygon label="dog" points="3,9;21,2;8.0,17"/>', BOX),
        ('<ellipse label="dog" cx="10" cy="10" rx="6" ry="2" rotation="90"/>', (8, 4, 12, 16)),
        ('<mask label="dog" rle="0, 270" left="3" top="2" width="18" height="15"/>', BOX),
        (
            '<polygon label="dog" points="3,2;5,5" group_id="1"/>'
            '<polygon label="dog" points="21,17" group_id="1"/>',
            BOX,
        ),
        ('<tag label="dog"/>', None),
        ('<box label="dog" xtl="4"/>', None),
    ],
)
def test_cvat_shapes(shapes, box, annotated):
    assert annotated("x.xml", cvat([cvat_image("e", shapes)])) == (["dog"], box and [("dog", box)])


def test_a_cvat_projects_subsets_are_splits(tmp_path):
    parts = {"Train": TRAIN, "Validation": {"a": VAL["e"]}}
    images = [
        cvat_image(stem, cvat_boxes(own), more=f'subset="{subset}"')
        for subset, photos in parts.items()
        for stem, own in photos.items()
    ]
    for subset, photos in parts.items():
        write_images(tmp_path / "images" / subset, photos)
    found = read(write(tmp_path / "annotations" / "default.xml", cvat(images)).parents[1])
    assert [objects(found, found.train), objects(found, found.val)] == list(parts.values())


PERCENT = {"x": 1000 / 41, "y": 400 / 23}  # the pixel 10, 4


@pytest.mark.parametrize(
    ("results", "box"),
    [
        (
            [region(**PERCENT, width=1200 / 41, height=400 / 23, rotation=90, rectanglelabels=["dog"])],
            (6, 4, 10, 16),
        ),
        ([region(**PERCENT, radiusX=500 / 41, radiusY=200 / 23, ellipselabels=["dog"])], (5, 2, 15, 6)),
        ([region(points=[[0, 0], [100, 50], [50, 100]], polygonlabels=["dog"])], (0, 0, 41, 23)),
        (
            [
                region(**value) | {"id": "r"}
                for value in ({"points": [[0, 0], [100, 100]]}, {"labels": ["dog"]}, {"choices": ["big"]})
            ],
            (0, 0, 41, 23),
        ),
        ([rectangle("dog", (6, 2, 42, 17), (23, 82))], BOX),
        ([region(choices=["dog"])], None),
        ([region(**PERCENT, width=0.5, keypointlabels=["dog"])], None),
    ],
)
def test_label_studio_regions(results, box, annotated):
    assert annotated("x.json", json.dumps([task("e.jpg", results)])) == (["dog"], box and [("dog", box)])


def test_label_studio_takes_the_newest_submitted_annotation(annotated):
    def made(name, day, **more):
        return {"result": [rectangle(name, BOX)], "updated_at": f"2025-01-0{day}"} | more

    all_made = [made("dog", 2), made("cat", 1), made("cat", 3, was_cancelled=True)]
    content = task("e.jpg", [rectangle("cat", BOX)], "predictions") | {"annotations": all_made}
    assert annotated("x.json", json.dumps([content]))[1] == VAL["e"]
    flat = {"image": "e.jpg", "annotation_id": 1, "label": [rectangle("dog", BOX)["value"]]}
    assert annotated("x.json", json.dumps([flat]))[1] == VAL["e"]


@pytest.mark.parametrize(
    "url",
    ["/data/local-files/?d=home/photos/{}.jpg", "s3://bucket/{}.jpg", "https://example.org/a/{}.jpg?key=1"],
)
def test_label_studio_urls(url, tmp_path):
    photos = {f"{name}/my%20{i}": [(name, BOX)] for name in ("cat", "dog") for i in range(3)}
    write_images(tmp_path, [stem.replace("%20", " ") for stem in photos])
    found = read(write_tasks(tmp_path / "x.json", photos, url=url))
    folders = [
        (photo.path.parent.name, found.class_names[photo.tags[0]]) for photo in found.train + found.val
    ]
    assert sorted(folders) == [("cat", "cat")] * 3 + [("dog", "dog")] * 3


def test_tasks_that_nobody_annotated_are_no_empty_scenes(tmp_path):
    file = write_tasks(write_images(tmp_path, [*herd(8), "new"]) / "x.json", herd(8))
    write(file, json.dumps([*json.loads(file.read_text()), {"id": 9, "data": {"image": "new.jpg"}}]))
    found = read(tmp_path)
    assert tags(found, found.train + found.val) == expected(herd(8)) and "task 9" in found.problems[0]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("e.json", labelme("e", [{"points": []}]), r'e.json, shapes\[0\] has no "label"'),
        ("e.json", labelme("e", [shape("polygon", [], "dgo")]), r"shapes\[0\] has the class 'dgo'"),
        ("e.json", labelme("e", [])[:-9], "e.json, line 1, column"),
        ("x.xml", cvat(['<track label="dog"/>']), 'holds tracks.*\n.*"CVAT for images'),
        ("x.xml", cvat([cvat_image("e", "<box/>")]), "image 'e.jpg', shape 1 has no label"),
        ("x.xml", cvat([cvat_image(s, cvat_boxes(VAL["e"])) for s in "ex"]), "no such image .see .*'x.jpg'"),
        ("x.json", json.dumps([task("e.jpg", [], "predictions")]), "predictions are not read"),
        ("x.json", json.dumps([task("e.mp4", [])]), "task 1 names no photos"),
        ("x.json", json.dumps([task("e.jpg", [region(height=1)])]), "task 1, region 1 has no label"),
        ("x.json", json.dumps([task("e.jpg", [region(choices=[n])]) for n in CLASSES]), "both annotate"),
        ("x.csv", 'image,label\ne.jpg,"[{""x"": 1}]"', "Export the project as JSON"),
    ],
    ids=range(11),
)
def test_faults_are_named(name, text, words, annotated):
    with pytest.raises(UserError, match=words):
        annotated(name, text)
