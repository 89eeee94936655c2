import unicodedata

import numpy as np
import pytest

from fulgurite.recipes.data.sources.landmarks import Landmarks
from fulgurite.recipes.errors import UserError

POINTS = np.array([[69.5, 109], [106, 113], [87, 132], [73, 152], [108, 154]])
PARTS = ("lefteye", "righteye", "nose", "leftmouth", "rightmouth")


def cells(separator, points=POINTS):
    return separator.join(f"{value:g}" for value in points.ravel())


def titles(separator, pattern, points="12345"):
    return separator.join(pattern.format(axis=axis, point=point) for point in points for axis in "xy")


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "points.txt").write_text(text, encoding="utf-8")
        return Landmarks(tmp_path / "points.txt")

    return read


FORMS = {
    "plain": f"al/a 1.jpg {cells(' ')}",
    "CelebA": f"1\n{titles(' ', '{point}_{axis}', PARTS)}\na 1.jpg  {cells('   ')}",
    "a label first": f"al/a 1.jpg\t7\t{cells(chr(9))}",
    "a score last": f"al/a 1.jpg {cells(' ')} 0.98",
    "a box and a score": f"al/a 1.jpg 50 70 130 180 0.98 {cells(' ')}",
    "no suffix": f'NAME_ID,{titles(",", "P{point}{axis}")}\n"al/a 1",{cells(",")}',
    "decimal commas": f"al/a 1.jpg;{cells(';').replace('.', ',')}",
    "quoted decimal commas": 'al/a 1.jpg,"69,5",' + cells(",").partition(",")[2],
    "a list in one cell": f'file,kps\nal/a 1.jpg,"{POINTS.tolist()}"',
    "x before y": f"path,x1,x2,x3,x4,x5,y1,y2,y3,y4,y5\nal/a 1.jpg,{cells(',', POINTS.T)}",
    "an index, from 0": f",file,{titles(',', 'kp{point}_{axis}', '01234')}\n0,al/a 1.jpg,{cells(',')}",
    "named, beside a box": f"{titles(';', '{point}_{axis}', PARTS[::-1])};x1;y1;image_id\n"
    f"{cells(';', POINTS[::-1])};50;70;.\\al\\a 1.jpg",
}


@pytest.mark.parametrize("form", FORMS)
def test_tables_as_tools_write_them(read, form):
    assert read(FORMS[form]).require(["/photos/al/a 1.jpg"]).tolist() == [POINTS.tolist()]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("path x1 y1\n", "holds no landmarks"),
        ("a.jpg 1 2 3 4", "line 1.*\nThere are 4 cells"),
        (f"a.jpg {cells(' ')}\nb.jpg {cells(' ')} 1", "line 2.*\nThere are 11 cells"),
        (f"a.jpg,{cells(',').replace('106', '')}", "There are 9 cells"),
        (f"a.jpg {cells(' ').replace('106', '1O6')}", "'1O6' is not a number"),
        (f"a.jpg {cells(' ', POINTS.T)}", "x1 … x5 y1 … y5"),
        (f"a.jpg {cells(' ', POINTS[[1, 0, 2, 4, 3]])}", "left and right"),
        (f"a.jpg {cells(' ', POINTS / 200)}", "not pixels"),
        (f"a.jpg {cells(' ')} {cells(' ')}", "unclear which are the points"),
    ],
)
def test_a_table_that_cannot_be_trusted(read, text, words):
    with pytest.raises(UserError, match=words):
        read(text)


def test_images_without_a_face_get_nan(read):
    table = read(f"a.jpg,,,,,,,,,,\nb.jpg,None\nc.jpg,{cells(',')}")
    points = table.require(["a.jpg", "b.jpg", "c.jpg", "d.jpg"], spare=1)
    assert np.isnan(points).all((1, 2)).tolist() == [True, True, False, True]
    with pytest.raises(UserError, match=r"no landmarks for 1 of 2 images, such as\n  d\.jpg"):
        table.require(["c.jpg", "d.jpg"])


def test_the_longest_ending_of_a_path_wins(read):
    table = read(f"1.jpg {cells(' ')}\nZoë/1.jpg {cells(' ', POINTS + 1)}")
    points = table.require([unicodedata.normalize("NFD", "/x/Zoë/1.jpg"), "/x/al/1.jpg"])
    assert points.tolist() == [(POINTS + 1).tolist(), POINTS.tolist()]


def test_a_spreadsheet_may_drop_leading_zeros(read):
    assert read(f"7 {cells(' ')}").require(["/x/007.jpg"]).tolist() == [POINTS.tolist()]


def test_a_line_is_never_guessed(read):
    with pytest.raises(UserError, match=r"fits both bo/1\.jpg and another"):
        read(f"1.jpg {cells(' ')}").require(["al/1.jpg", "bo/1.jpg"])
    table = read(
        "".join(f"{n}.jpg {cells(' ', POINTS + k)}\n" for n, k in zip("aabb", (0, 0, 0, 9), strict=True))
    )
    assert table.require(["a.jpg"]).tolist() == [POINTS.tolist()]
    with pytest.raises(UserError, match=r"several lines for b\.jpg"):
        table.require(["b.jpg"])
