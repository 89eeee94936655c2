import pytest

from fulgurite.recipes.data.sources.tag_list import LabelledSets, tags_of
from fulgurite.recipes.errors import UserError

TAGS = {"a.jpg": ["cat", "person"], "b.jpg": ["person"], "c.jpg": ["cat"]}
ROBOFLOW = "filename, Unlabeled, cat, person\na.jpg, 0, 1, 1\nb.jpg, 0, 0, 1\nc.jpg, 0, 1, 0\n"


def write(folder, text, name="labels.csv"):
    folder.mkdir(exist_ok=True)
    for image in TAGS:
        (folder / image).touch()
    (folder / name).write_text(text)
    return folder / name


def read(source, multi_label=None):
    files = LabelledSets(multi_label).find_images(source)
    return {files.name(index): tags_of(files.class_names[label]) for index, label in enumerate(files.labels)}


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,cat,person\nb.jpg,person\nc.jpg,cat\n",
        'a.jpg,"cat, person"\nb.jpg,person\nc.jpg,cat\n',
        "file;tags\na.jpg;cat|Person\nb.jpg;person\nc.jpg;cat\n",
        'path,label\na.jpg,"person,cat"\nb.jpg,person\nc.jpg,cat\n',
        "path,label\na.jpg,cat\na.jpg,person\nb.jpg,person\nc.jpg,cat\n",
        "image,labels\na,\"['cat', 'person']\"\nb,['person']\nc,['cat']\n",
        "file,cat,person\na.jpg,1,1\nb.jpg,0,1\nc.jpg,1,0\n",
        "```\nfile,tags\na.jpg,cat;person\nb.jpg,person\nc.jpg,cat\n```\n",
        "file,cat,person\na.jpg,x,x\nb.jpg,,x\nc.jpg,x,\n",
        "file,label,confidence\na.jpg,cat,1\na.jpg,person,1\nb.jpg,person,1\nb.jpg,cat,0\nc.jpg,cat,1\n",
    ],
)
def test_every_form_gives_the_same_tags(text, tmp_path):
    assert read(write(tmp_path, text)) == TAGS


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.jpg 0\nb.jpg 1\n", ["0", "1"]),
        ('a.jpg,"cat, tabby"\nb.jpg,dog\n', ["cat, tabby", "dog"]),
        ("a.jpg\tcat, tabby\nb.jpg\tdog\n", ["cat, tabby", "dog"]),
        ('a.jpg,"cat, tabby"\nb.jpg,"cat, Tabby"\n', ["cat, tabby"] * 2),
        ("path,label,tags\na.jpg,cat,x;y\nb.jpg,dog,y\n", ["cat", "dog"]),
        ("path,label,dark,blurred\na.jpg,0,1,1\nb.jpg,1,0,1\n", ["0", "1"]),
        ("file,has_cat\na.jpg,0\nb.jpg,1\n", ["0", "1"]),
    ],
)
def test_a_list_of_one_label_each_stays_one(text, labels, tmp_path):
    assert read(write(tmp_path, text)) == {"a.jpg": labels[:1], "b.jpg": labels[1:]}


def test_the_setting_decides_what_a_comma_means(tmp_path):
    file = write(tmp_path, 'a.jpg,"cat,dog"\nb.jpg,dog\n')
    assert (read(file, False)["a.jpg"], read(file)["a.jpg"]) == (["cat,dog"], ["cat", "dog"])
    assert read(write(tmp_path, 'a.jpg,"cat,dog"\nb.jpg,\n'), True) == {"a.jpg": ["cat", "dog"], "b.jpg": []}


def test_commas_that_may_part_tags_get_a_warning(tmp_path, caplog):
    file = write(tmp_path, 'a.jpg,"cat, tabby"\nb.jpg,"fox, red"\nc.jpg,cat\n')
    assert read(file)["a.jpg"] == ["cat, tabby"] and "line 1 has 'cat, tabby'" in caplog.text


def test_roboflows_folders_are_found_and_its_classes_may_have_any_name(tmp_path):
    tables = [write(tmp_path / name, ROBOFLOW, "_classes.csv") for name in ("train", "valid", "test")]
    assert LabelledSets(None).find_parts(tmp_path, None) == (tables[0], tables[1])
    assert LabelledSets(None).find_parts(tmp_path / "train", tmp_path / "test") == (tables[0], tables[2])
    assert read(tables[0]) == TAGS
    tables[0].write_text("filename, Unlabeled, height, test\na.jpg, 0, 1, 1\nb.jpg, 1, 0, 0\n")
    assert read(tables[0]) == {"a.jpg": ["height", "test"], "b.jpg": []}


def test_a_column_parts_training_from_validation(tmp_path):
    file = write(tmp_path, "file,tags,split\na.jpg,cat;person,train\nb.jpg,person,valid\nc.jpg,cat,test\n")
    train, val = LabelledSets(None).find_parts(file, None)
    assert (read(train), read(val)) == ({"a.jpg": ["cat", "person"]}, {"b.jpg": ["person"]})


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("file,tags\na.jpg,cat dog\nb.jpg,cat\nc.jpg,dog\n", "a.csv", "one tag or several"),
        ("file,cat,person\na.jpg,1,1\nb.jpg,maybe,0\nc.jpg,0,1\n", "a.csv", "line 3 has 'maybe'"),
        (ROBOFLOW.replace("b.jpg, 0, 0", "b.jpg, 0, 2"), "_classes.csv", "line 3 has '2' under 'cat'"),
        ("file,tags\nx.jpg,cat;dog\n", "a.csv", "Move the table"),
        ("file,tags\na.jpg,cat;dog\n,cat\n", "a.csv", "line 3 names no image"),
    ],
)
def test_what_is_unclear_is_refused(text, name, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(write(tmp_path, text, name))
