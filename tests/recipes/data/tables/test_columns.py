import pytest

from fulgurite.recipes.data.sources.label_list import read_label_list
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.validation.pair_list import read_pairs


@pytest.fixture
def write(tmp_path):
    for name in ("a.jpg", "b, c.jpg"):
        (tmp_path / name).touch()

    def write(text):
        (tmp_path / "list.csv").write_text(text, encoding="utf-8")
        return tmp_path / "list.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        'label,path\n7,a.jpg\n"cat, wild","b, c.jpg"\n',
        "My photos\nFile name;Class;Remarks\na.jpg;7;ok\n\nb, c.jpg;cat, wild\n",
        ',image,width,label\n0,a.jpg,640,7.0\n1,"b, c.jpg",480,"cat, wild"\n',
        "LABEL\tnote\tImage_Path\n7\t\ta.jpg\ncat, wild\tsee x.jpg\tb, c.jpg\n",
        'label,path\n7,a.jpg\nlabel,path\n"cat, wild","b, c.jpg"\n',
        'path,label\na.jpg,7\nb, c.jpg,"cat, wild"\n',
        "path;label\na.jpg;7\nb, c.jpg;cat, wild\n",
        "7\ta.jpg\ncat, wild\tb, c.jpg\n",
        'image_id,label,age\na.jpg,7,45\n"b, c.jpg","cat, wild",50\n',
        'image_id,file,label\n1,a.jpg,7\n2,"b, c.jpg","cat, wild"\n',
    ],
)
def test_a_header_finds_a_lists_columns(write, text):
    assert list(read_label_list(write(text))) == [("a.jpg", "7"), ("b, c.jpg", "cat, wild")]


def test_a_header_finds_a_pair_lists_columns(write, tmp_path):
    (pair,) = read_pairs(write("is_same;img2;fold;img1\n0;a.jpg;1;b, c.jpg\n"), [tmp_path])
    assert pair == (str(tmp_path / "b, c.jpg"), str(tmp_path / "a.jpg"), False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("label,path\n7,b, c.jpg\n", "line 2.*\nThe header has 2 columns, and this line 3"),
        ("label,path\n7\n", "and this line 1"),
        ("label,path\n,a.jpg\n", "path and then its label"),
        ("path,class,label\na.jpg,cat,7\n", "The label is 'cat,7'.*\n.*header"),
        ("a.jpg;3,5\n", "The label is '3,5'"),
    ],
)
def test_what_a_header_leaves_open_is_refused(write, text, words):
    with pytest.raises(UserError, match=words):
        list(read_label_list(write(text)))
