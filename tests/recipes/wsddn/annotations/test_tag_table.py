import pytest

from fulgurite.recipes.errors import UserError

from .sets import CLASSES, TRAIN, expected, names, read, tags, write, write_images

SAVED = {
    "quoted": 'file,tags\na.jpg,"cat, traffic light"\nb.jpg,dog\nc.jpg,\nd.jpg,cat',
    "unquoted": "file,tags\na.jpg,cat,traffic light\nb.jpg,dog\nc.jpg\nd.jpg,cat",
    "excel": "\ufeffsep=;\r\nMy photos, 2024;\r\n;\r\nFile Name;Tags\r\na.jpg;cat,traffic light\r\n\r\n"
    "b.jpg;dog\r\nc.jpg;None\r\nd.jpg;cat\r\n;\r\n",
    "tabs": "a.jpg\tcat\ttraffic light\nb.jpg\tdog\nc.jpg\nd.jpg\tcat",
    "title, no header": "Photos\na.jpg,cat|traffic light\nb.jpg,dog\nc.jpg,\nd.jpg,cat",
    "tags first": "cat,traffic light;a.jpg\ndog;b.jpg\n;c.jpg\ncat;d.jpg",
    "rows": "filename,width,class,xmin\na.jpg,9,cat,1\nb.jpg,9,dog,1\nc.jpg,9,,\nd.jpg,9,ＣAT.,1\n"
    "A.JPG,9,traffic  light,0",
    "columns": "id,tag 1,tag 2,notes,image\n1,cat,traffic light,,a.jpg\n2,,dog,wet,b.jpg\n3,,,,c.jpg\n"
    "4,cat,,,d.jpg",
    "flags": ",file, cat, dog, traffic light,camera,who\n0,a.jpg, 1, 0, 1,1,x y\n1,b.jpg, 0, 1.0, 0,1,z\n"
    "2,c.jpg,0,FALSE,,1,z\n3,d.jpg,x,0.0e+00,0,1,z",
    "no suffix": "image_id,label,class_name\na,1,cat;traffic light\nb,2,dog\nc,,\nd,1,cat",
    "joined": "id,tags\na,cat;traffic light\nb,dog\nid,tags\nc,\nd,cat",
    "bare": "a,cat,traffic light\nb,dog\nc\nd,cat",
    "backslashes": "path,labels\n.\\images\\a.jpg,cat;traffic light\nimages\\b.jpg,dog\nimages/c.jpg,\n"
    "images/d.jpg,cat",
    "another machine": "C:\\my\\a.jpg,cat,traffic light\nC:\\my\\b.jpg,dog\nC:\\my\\c.jpg\nC:\\my\\d.jpg,cat",
    "pandas": "file,tags\na.jpg,\"['cat', 'traffic light']\"\nb.jpg,['dog']\nc.jpg,[]\nd.jpg,['cat']",
    "german": "Bild;Tier\na.jpg;cat\na.jpg;traffic light\nBild;Tier\nb.jpg;dog\nc.jpg;\nd.jpg;cat",
}


@pytest.fixture
def table(tmp_path):
    write_images(tmp_path / "images", TRAIN)
    return lambda text, **data: read(write(tmp_path / "tags.csv", text), **data)


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_as_people_save_it(saved, table):
    found = table(SAVED[saved])
    assert found.class_names == CLASSES
    assert tags(found, found.train + found.val) == expected(TRAIN)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("file,tags\na.jpg,cat\nb.jpg,dog\nc.jpg,cat dog", "line 4 has 'cat dog', which could be one tag"),
        ("file,tags,site\na.jpg,cat,dog,north", "line 2 has 4 cells"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,0,1\nc.jpg,2,1", "line 4 has '2' under 'cat'"),
        ("file,cat,dog\na.jpg,0,0\nb.jpg,3,1\nc.jpg,2,1", "line 3 has '3' under 'cat'"),
        ("file,cat,dog\na.jpg,1,\nb.jpg,l,1\nc.jpg,1,", "line 3 has 'l' under 'cat'"),
        ("file,species,category\na.jpg,cat,animal", "any of 'species', 'category'"),
        ("file,animal,wet\na.jpg,cat,1", "any of 'animal', 'wet'"),
        ("a.jpg,1,0\nb.jpg,0,1", "no header, and column 2 holds numbers"),
        ("file,tags\na.jpg,cat\n,dog", "line 3 names no image"),
        ('file,tags\na.jpg,"cat\nb.jpg,dog', "line 2: .* quotes"),
        ('file,tags\na.jpg,"cat\nb.jpg,dog"', "line 2 has the image 'b.jpg' among its tags"),
        ("file,tags\na.jpg,cat\nb.jpg,N/A", "line 3 has the tag 'N/A'"),
        ("file,tags\na.jpg,cat\nb.jpg,cat\nx.jpg,cat", r"no such image \(see .*line 4\)"),
        ("file,tags,split\na.jpg,cat,train\nb.jpg,cat,tset", "line 3 is in the split 'tset'"),
        ("a.jpg cat\nb.jpg dog", "one column"),
        ("file,tags", "names no photo"),
        ("f\0i\0l\0e\0", "UTF-8"),
    ],
)
def test_an_ambiguous_table_names_its_cause(text, words, table):
    with pytest.raises(UserError, match=words):
        table(text)


def test_one_column_of_flags_is_one_class(table):
    found = table("file,fox\na.jpg,1\nb.jpg,0\nc.jpg,1\nd.jpg,0")
    assert (found.class_names, found.problems) == (["fox"], [])
    assert tags(found, found.train + found.val) == {"a": ["fox"], "b": [], "c": ["fox"], "d": []}


def test_labels_of_0_and_1_are_queried(table):
    text = "file,label\na.jpg,1\nb.jpg,0\nc.jpg,1\nd.jpg,0"
    assert "data.negative_tags=[0]" in table(text).problems[0]
    assert table(text, negative_tags=[0]).class_names == ["1"]


def test_a_column_may_give_the_splits(table):
    found = table("file,tags,Split\na.jpg,cat,Train\nb.jpg,cat,valid\nc.jpg,,train\nd.jpg,cat,test")
    assert (names(found.train), names(found.val)) == (["a.jpg", "c.jpg"], ["b.jpg"])


def test_a_spreadsheet_may_drop_leading_zeros(table, tmp_path):
    write_images(tmp_path / "images", ["007", "010"])
    found = table("id,tags\n7,cat\n10,cat")
    assert sorted(names(found.train + found.val)) == ["007.jpg", "010.jpg"]


@pytest.mark.parametrize(("stored", "typed"), [("Zo\xeb", "Zoe\u0308"), ("Zoe\u0308", "Zo\xeb")])
def test_a_folders_accents_match_however_they_are_stored(table, tmp_path, stored, typed):
    write_images(tmp_path, ["al/x", f"{stored}/y"])
    found = table(f"al/x.jpg,cat\n{typed}/y.jpg,cat")
    assert tags(found, found.train + found.val) == {"x": ["cat"], "y": ["cat"]}


def test_a_name_that_fits_two_photos_is_given_to_neither(table, tmp_path):
    write_images(tmp_path, ["one/x", "two/x", "two/y"])
    with pytest.raises(UserError, match=r"any of 'one/x.jpg', 'two/x.jpg'"):
        table("x.jpg,cat\ny.jpg,cat")
