"""Tables whose columns say more than a photo's tags."""

import pytest

from fulgurite.recipes.errors import UserError

from .sets import BOX, TRAIN, VAL, expected, names, read, tags, write, write_beside, write_images, xml

PETS = {"a": ["cat"], "b": ["dog"], "c": ["cat", "dog"], "d": ["cat"]}
FLAGS = "file,cat,dog a.jpg,1,0 b.jpg,0,1 c.jpg,1,1 d.jpg,1,0"
TAGS = "file,label a.jpg,cat b.jpg,dog c.jpg,cat;dog d.jpg,cat"


def beside(rows, *columns):
    """A table from rows and further columns, each given with spaces between its lines and _ for nothing."""
    lines = zip(*(text.split() for text in (rows, *columns)), strict=True)
    return "\n".join(",".join("" if cell == "_" else cell for cell in line) for line in lines)


def all_tags(found):
    return tags(found, found.train + found.val)


@pytest.fixture
def table(tmp_path):
    write_images(tmp_path / "images", TRAIN)
    return lambda text, **data: read(write(tmp_path / "tags.csv", text), **data)


@pytest.mark.parametrize(
    "title", ["date", "camera", "note", "split", "label", "train", "id", "index", "fold"]
)
def test_any_title_marked_with_x_is_a_class(table, title):
    found = table(beside(FLAGS, f"{title} x _ _ X"))
    assert all_tags(found) == PETS | {"a": sorted(["cat", title]), "d": sorted(["cat", title])}


@pytest.mark.parametrize("cells", ["1 _ _ 1", "1 0 0 1", "yes no no yes", "✓ _ _ ✓"])
def test_a_class_called_date_takes_any_flags(table, cells):
    assert all_tags(table(beside(FLAGS, f"date {cells}")))["a"] == ["cat", "date"]


@pytest.mark.parametrize("rows", [FLAGS, TAGS])
@pytest.mark.parametrize(
    "column",
    [
        "date 2024-01-02 _ 2024-01-03 _",
        "camera 1 1 1 1",
        "camera 0 1 2 1",
        "fold 0 1 0 1",
        "verified 1 0 1 1",
        "set A B A B",
        "valid 1 1 1 1",
    ],
)
def test_bookkeeping_is_no_class(table, rows, column):
    assert all_tags(table(beside(rows, column))) == PETS


@pytest.mark.parametrize("rows", [FLAGS, TAGS])
@pytest.mark.parametrize(
    "columns",
    [
        ["is_valid False False False True"],
        ["IsTest 0 0 0 1"],
        ["validation _ _ _ x"],
        ["is_training_image 1 1 1 0"],
        ["train 1 1 1 0", "val 0 0 0 1"],
        ["Subset train train train dev"],
        ["partition TRAIN TRAIN TRAIN VALIDATE"],
        ["Teil train train train test"],
        ["set A B A B", "split train train train val", "is_valid 0 0 0 1"],
    ],
)
def test_a_column_parts_training_from_validation(table, rows, columns):
    found = table(beside(rows, *columns))
    assert (all_tags(found), names(found.val)) == (PETS, ["d.jpg"])


def test_a_train_beside_a_split_column_is_a_class(table):
    found = table(beside(FLAGS, "train 1 0 0 0", "is_valid 0 0 0 1"))
    assert (found.class_names, names(found.val)) == (["cat", "dog", "train"], ["d.jpg"])


def test_splits_without_a_header(table):
    found = table("TRAIN,a.jpg,cat\nTRAIN,b.jpg,train\nTEST,c.jpg,cat")
    assert (found.class_names, names(found.val)) == (["cat", "train"], ["c.jpg"])


@pytest.mark.parametrize("file", ["{}.csv", "{}/labels.csv"])
def test_a_training_table_beside_a_test_table_keeps_its_validation_rows(tmp_path, file):
    write_images(tmp_path / "train", PETS)
    write_images(tmp_path / "test", "e")
    write(tmp_path / file.format("train"), beside(TAGS, "is_valid 0 0 0 1"))
    write(tmp_path / file.format("test"), "file,label\ne.jpg,cat")
    found = read(tmp_path)
    assert (names(found.train), names(found.val)) == (["a.jpg", "b.jpg", "c.jpg"], ["d.jpg"])
    assert names(read(tmp_path, val_split="test").val) == ["e.jpg"]


def test_two_splits_may_each_have_a_photo_of_one_name(tmp_path):
    write_images(tmp_path, ["train/1", "train/2", "valid/1"])
    found = read(write(tmp_path / "tags.csv", "file,tags,is_valid\n1.jpg,cat,0\n2.jpg,dog,0\n1.jpg,dog,1"))
    assert [(photo.name, photo.tags) for photo in found.train + found.val] == [
        ("train/1.jpg", (0,)),
        ("train/2.jpg", (1,)),
        ("valid/1.jpg", (1,)),
    ]


def test_a_photo_with_rows_in_two_splits_stays_whole(table):
    found = table("file,label,split\na.jpg,cat,train\nb.jpg,dog,val\na.jpg,dog,val\nc.jpg,,train")
    assert (tags(found, found.train), names(found.val)) == ({"a": ["cat", "dog"], "c": []}, ["b.jpg"])
    assert "1 photos have rows in two splits" in found.problems[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (beside(FLAGS, "category in out in out"), "under 'category', or a class in each of 'cat', 'dog'"),
        (beside(FLAGS, "label 0 1 2 1"), "under 'label', or a class in each"),
        ("file,category,fox\na.jpg,day,1\nb.jpg,night,0", "under 'category', or a class in each of 'fox'"),
        (beside(FLAGS, "split 0 0 0 1"), "line 2 is in the split '0'"),
        (beside(TAGS, "is_valid 0 0 ture 1"), "line 4 has 'ture' under 'is_valid'"),
        (beside(TAGS, "Teil train _ train test"), "line 3 is in the split ''"),
        (beside(TAGS, "valid 1 0 1 1"), "could mean validation, or usable"),
        ("file,is_bus,is_train\na.jpg,1,0\nb.jpg,0,1", "could mark the training rows, or a class"),
        (beside(FLAGS, "date x x z _"), "line 4 has 'z' under 'date'"),
    ],
)
def test_unclear_columns_are_asked_about(table, text, words):
    with pytest.raises(UserError, match=words):
        table(text)


def test_what_settles_between_flags_and_a_column_of_tags(table):
    assert all_tags(table(beside(FLAGS, "category cat dog cat cat"))) == PETS
    assert all_tags(table(beside(FLAGS, "category _ _ _ _"))) == PETS
    assert all_tags(table(beside(FLAGS, "category in out sea air"), group_by="category")) == PETS
    assert table(beside(FLAGS, "tags in out in out")).class_names == ["in", "out"]


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("0.9", "0.1"), ("true", "false")])
def test_a_row_without_confidence_says_that_its_class_is_absent(table, yes, no):
    rows = [("a", "cat", yes), ("a", "dog", no), ("b", "dog", yes), ("c", "fox", no), ("d", "cat", yes)]
    lines = [f"{stem},verification,/m/{name},{value}" for stem, name, value in rows]
    found = table("\n".join(["ImageID,Source,LabelName,Confidence", *lines]))
    assert found.class_names == ["/m/cat", "/m/dog"]
    assert all_tags(found) == {"a": ["/m/cat"], "b": ["/m/dog"], "c": [], "d": ["/m/cat"]}


@pytest.mark.parametrize(
    ("titles", "cells"),
    [
        ("width,height,xmin,ymin,xmax,ymax", "41,23,4,3,21,17"),
        ("width,height,xmin,ymin,xmax,ymax", "82,46,7,5,42,34"),
        ("x1,y1,x2,y2,width,height,occluded,blurred,dark", "3,2,21,17,18,15,1,0,1"),
        ("bbox_x,bbox_y,bbox_width,bbox_height", "3,2,18,15"),
        ("left,top,right,bottom", '"3,0",2,21,17'),
        ("XMin,XMax,YMin,YMax", f"{3 / 41},{21 / 41},{2 / 23},{17 / 23}"),
    ],
)
def test_a_table_of_boxes(table, titles, cells):
    rows = [f"a.jpg,cat,0,{cells}", "b.jpg,,0", f"c.jpg,cat,1,{cells}", f"c.jpg,cat,1,{cells}", "d.jpg,cat,1"]
    found = table("\n".join([f"filename,class,is_valid,{titles}", *rows]))
    truths = [photo.truth and photo.truth.boxes.tolist() for photo in found.train + found.val]
    assert (truths, names(found.val)) == ([[list(BOX)], [], [list(BOX)] * 2, None], ["c.jpg", "d.jpg"])


def boxes_table(photos):
    rows = [f"{stem}.jpg,41,23,{name},4,3,21,17" for stem in photos for name, _ in photos[stem]]
    return "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows])


@pytest.mark.parametrize(
    ("images", "xmls", "tables"),
    [
        ("{}", "{}", "."),
        ("images/{}", "images/{}", "annotations"),
        (".", ".", "."),
        ("images", "annotations", "."),
    ],
)
def test_tables_made_from_xml_files_give_their_boxes_and_splits(tmp_path, images, xmls, tables):
    for split, photos in (("train", TRAIN), ("test", VAL)):
        write_images(tmp_path / images.format(split), photos)
        write(tmp_path / tables / f"{split}_labels.csv", boxes_table(photos))
        for stem, objects in photos.items():
            text = xml(objects).replace("</name>", "</name><difficult>1</difficult>")
            write(tmp_path / xmls.format(split) / f"{stem}.xml", text)
    found = read(tmp_path)
    assert tags(found, found.train) == {stem: names for stem, names in expected(TRAIN).items() if names}
    (photo,) = found.val
    assert (photo.truth.boxes.tolist(), photo.truth.difficult.tolist()) == ([list(BOX)], [True])


def test_xml_files_give_boxes_to_the_tags_that_agree_with_them(tmp_path):
    write_beside(tmp_path, TRAIN)
    found = read(
        write(tmp_path / "tags.csv", "file,tags,split\na.jpg,cat,train\nb.jpg,dog,train\nd.jpg,cat,val")
    )
    assert tags(found, found.train) == {"a": ["cat"], "b": ["dog"]}
    assert [photo.truth and photo.truth.boxes.tolist() for photo in found.train] == [None, [list(BOX)]]


def test_one_xml_file_does_not_serve_two_photos_of_its_name(tmp_path):
    write_images(tmp_path, ["north/1", "south/1"])
    write(tmp_path / "annotations" / "1.xml", xml([("cat", BOX)]))
    found = read(write(tmp_path / "tags.csv", "file,tags\nnorth/1.jpg,cat\nsouth/1.jpg,cat"))
    assert [photo.truth for photo in found.train + found.val] == [None, None]
