"""The fifth column of an ``.npz`` file."""

import zipfile

import numpy as np
import pytest

from fulgurite.recipes.wsddn.proposals.npz import is_our_npz, write_npz

from .samples import BOXES, INCLUSIVE, get, photo, refusal

PHOTOS = [photo("a.jpg"), photo("b.jpg")]
SURE = np.column_stack([BOXES, np.float32([0.25, 1, 0.5])])


@pytest.mark.parametrize(("rows", "version"), [(BOXES, b"1"), (SURE, b"2")])
def test_only_a_file_with_confidences_is_version_2_and_both_come_back(rows, version, tmp_path):
    with (path := tmp_path / "a.npz").open("wb") as file:
        write_npz(file, PHOTOS, [rows, rows[:0]])
    with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
        assert archive.comment == b"fulgurite proposals " + version and is_our_npz(path)
        assert arrays["a.jpg"][:, :4].tolist() == INCLUSIVE.tolist()
    assert [boxes.tolist() for boxes in get(PHOTOS, path)] == [rows.tolist(), []]


def test_the_surest_boxes_are_kept_and_further_columns_passed_over(tmp_path):
    rows = np.column_stack([INCLUSIVE[[0, 1, 2, 2]], [0.25, 1, 0.125, 0.5], [7, 8, 9, 9]])
    np.savez(tmp_path / "a.npz", a=rows)
    assert get(PHOTOS[:1], tmp_path / "a.npz", max_boxes=2)[0].tolist() == SURE[1:].tolist()


@pytest.mark.parametrize("value", [-0.1, 3, np.nan])
def test_a_fifth_column_of_anything_else_is_refused(value, tmp_path):
    np.savez(tmp_path / "a.npz", a=np.column_stack([INCLUSIVE, [0.5, value, 1]]))
    assert "the fifth is no confidence" in refusal(PHOTOS[:1], tmp_path / "a.npz")
