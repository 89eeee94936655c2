"""Each kind of table gives the clean file's result in every combination of the ways to save it."""

import csv
import io
import itertools

import numpy as np
import pytest

from fulgurite.data.alignment import ARCFACE_TEMPLATE
from fulgurite.recipes.data.sources.label_list import read_label_list
from fulgurite.recipes.data.sources.landmarks import Landmarks
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.validation.pair_list import read_pairs

from ...wsddn.annotations.sets import read, tags
from ..folders import write_image

A, B, C = NAMES = ["Jo Doe/Jo Doe_0001.JPG", "Jo Doe/Jo Doe_0002.png", "Zoë, 2nd/my photo 3.jpg"]
POINTS = (ARCFACE_TEMPLATE * np.array([1, 2, 20])[:, None, None]).round(1).astype(np.float32)
PAIRS = [(A, B, True), (C, A, False)]


def pairs_in(file):
    cut = len(str(file.parent)) + 1
    return [(first[cut:], second[cut:], same) for first, second, same in read_pairs(file, [file.parent])]


def tags_in(file):
    found = read(file)
    return tags(found, found.train + found.val)


KINDS = {  # the header, the rows, the reader and its result
    "list": (
        ["Path", "Label"],
        [[A, 7], [B, 7], [C, "Zoë Roe"]],
        lambda file: list(read_label_list(file)),
        [(A, "7"), (B, "7"), (C, "Zoë Roe")],
    ),
    "pairs": (["First", "Second", "Same"], [[A, B, 1], [C, A, 0]], pairs_in, PAIRS),
    "lfw": (["name", "i", "name", "j"], [["Jo Doe", 1, 2], ["Zoë, 2nd", 3, "Jo Doe", 1]], pairs_in, PAIRS),
    "landmarks": (
        ["File", *(f"{axis}{point}" for point in range(1, 6) for axis in "xy")],
        [[name, *map(str, points.ravel())] for name, points in zip(NAMES, POINTS, strict=True)],
        lambda file: Landmarks(file).require(NAMES).tolist(),
        POINTS.tolist(),
    ),
    "tags": (
        ["File", "Tags"],
        [[A, "cat"], [B, "traffic light"], [C, "cat"]],
        tags_in,
        {"Jo Doe_0001": ["cat"], "Jo Doe_0002": ["traffic light"], "my photo 3": ["cat"]},
    ),
}
WAYS = ("crlf and bom", "blank lines", "header", "title", "backslashes", "quotes")


def saved(header, rows, separator, ways):
    rows = [header] * ("header" in ways) + rows
    if "backslashes" in ways:
        rows = [[str(cell).replace("/", "\\") for cell in row] for row in rows]
    if "title" in ways:
        rows = [["Our photos, spring 2024"], *rows]
    if "blank lines" in ways:
        rows = [line for row in rows for line in ([], row, ["", ""])]
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=separator,
        lineterminator="\r\n" if "crlf and bom" in ways else "\n",
        quoting=csv.QUOTE_ALL if "quotes" in ways else csv.QUOTE_MINIMAL,
    ).writerows(rows)
    return text.getvalue().encode("utf-8-sig" if "crlf and bom" in ways else "utf-8")


@pytest.fixture
def file(tmp_path):
    for name in NAMES:
        write_image(tmp_path / name)
    return tmp_path / "table.csv"


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_save_a_table(kind, separator, file):
    header, rows, reader, expected = KINDS[kind]
    for chosen in itertools.product([False, True], repeat=len(WAYS)):
        ways = list(itertools.compress(WAYS, chosen))
        file.write_bytes(saved(header, rows, separator, ways))
        assert reader(file) == expected, ways


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("kind", ["list", "pairs", "landmarks", "tags"])
def test_a_header_allows_any_order_and_more_columns(kind, separator, file):
    header, rows, reader, expected = KINDS[kind]
    header, rows = ["Notes", *header[::-1]], [["seen twice", *row[::-1]] for row in rows]
    file.write_bytes(saved(header, rows, separator, WAYS))
    assert reader(file) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("kind", KINDS)
def test_another_encoding_is_refused(kind, encoding, file):
    header, rows, reader, _ = KINDS[kind]
    file.write_bytes(saved(header, rows, ",", ["header"]).decode().encode(encoding))
    with pytest.raises(UserError, match="is not UTF-8 text"):
        reader(file)
