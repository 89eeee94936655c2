import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.validation.pair_list import find_pair_list, read_pairs
from fulgurite.recipes.face.verification import draw_pairs

from ..data.folders import write_people


@pytest.fixture
def read(tmp_path):
    write_people(tmp_path, {"Al": 2, "Agent 7": 3, unicodedata.normalize("NFD", "Zoë"): 1})

    def read(text):
        (tmp_path / "pairs.txt").write_bytes(text.encode())
        pairs = read_pairs(tmp_path / "pairs.txt", [tmp_path])
        return [(Path(first).stem, Path(second).stem, same) for first, second, same in pairs]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1\t1\nAl\t1\t2\nAgent 7\t3\tAl\t1\n",
        "1\nAl 1 2\nAgent 7 3 Al 1",
        '\ufeffOur pairs;;;\r\n;;;\r\nname;i;name;j\r\nAl;1;2;\r\n\r\n"Agent 7";3;Al;1.0\r\n',
        "Al 1 2\nAgent\xa07 3 Al 1",
        "n2,name2,n1,name1,remarks\n2,Al,1,Al,ok\n1,Al,3,Agent 7,\n",
        "name,imagenum1,imagenum2,\nAl,1,2,\nAgent 7,3,Al,1\n",
        "Al/Al_0001.png Al/Al_0002.png 1\nAgent 7/Agent 7_0003.png Al/Al_0001.png 0\n",
        "a,b,same\nAl\\Al_0001.png,./Al/Al_0002.png,TRUE\nAgent 7\\Agent 7_0003.png, Al\\Al_0001.png, -1\n",
        "Al/Al_0001.png,Al/Al_0002.png,Yes\nAgent 7/Agent 7_0003.png,Al/Al_0001.png,No",
        "Al Al_0001.png Al Al_0002.png\nAgent 7 Agent 7_0003.png Al Al_0001.png\n",
        "1\nAl\tAl_0001.png\tAl_0002.png\nAgent 7\tAgent 7_0003.png\tAl\tAl_0001.png\n",
        "al,Al/Al_0001.png,Al,Al/Al_0002.png,1\nAgent 7,Agent 7_0003.png,Al,Al_0001.png,0\n",
        "x;Al/Al_0001.png;X;Al/Al_0002.png;y\nagent;Agent 7/Agent 7_0003.png;al;Al/Al_0001.png\n",
        "name1,name2,img1,img2\nAl,Al,Al_0001.png,Al_0002.png\nAgent 7,Al,Agent 7_0003.png,Al_0001.png\n",
        "1 Al/Al_0001.png Al/Al_0002.png\n0 Agent 7/Agent 7_0003.png Al/Al_0001.png\n",
    ],
)
def test_every_form_gives_the_same_pairs(read, caplog, text):
    assert read(text) == [("Al_0001", "Al_0002", True), ("Agent 7_0003", "Al_0001", False)]
    assert "promises" not in caplog.text


def test_accents_match_however_they_are_stored(read):
    assert read("Zoë 1 Al 1") == read("Zoë/Zoë_0001.png Al/Al_0001.png 0")


def test_a_list_shorter_than_its_header_is_reported(read, caplog):
    assert len(read("10 300\nAl 1 2\n")) == 1
    assert "promises 6000 pairs, but it holds 1" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Al 1 2\nAl 1 3\n", "line 2.*\nThere is no image Al/Al_0003"),
        ("Al 1 Bo 2\n", "line 1.*\nThere is no image Bo/Bo_0002"),
        ("Agent 7\t1\t9\n", "no image Agent 7/Agent 7_0009"),
        ("Al/Al_0001.png Al/9.png 1\n", "no image Al/9.png"),
        ("Al/Al_0001.png Al/Al_0002.png\n", "line 1.*\nA pair is written"),
        ("Al/Al_0001.png Al/Al_0002.png 2\n", "line 1.*\nA pair is written"),
        ("Al Al_0001.png Al 9.png\n", "no image Al 9.png"),
        ("Al 1\nAl 1 2\n", "line 1.*\nA pair is written"),
        ("Al 1 2\nthe end\n", "line 2"),
        ("10 300\n", "holds no pairs"),
    ],
)
def test_bad_lists(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_the_list_of_the_split_is_found(tmp_path):
    for name in ("pairsDevTrain.txt", "pairsDevTest.txt", "people.txt"):
        (tmp_path / name).touch()
    assert find_pair_list([tmp_path], "test") == tmp_path / "pairsDevTest.txt"
    assert find_pair_list([tmp_path], "val") == tmp_path / "pairsDevTest.txt"
    (tmp_path / "test").mkdir()
    assert find_pair_list([tmp_path], "val") is None
    (tmp_path / "pairs.csv").touch()
    with pytest.raises(UserError, match=r"several pair lists.*data\.pairs="):
        find_pair_list([tmp_path], "test")


@given(st.lists(st.integers(0, 6), min_size=1, max_size=30))
def test_drawn_pairs_are_balanced_distinct_and_as_many_as_possible(labels):
    identities = np.array(labels)
    pairs, same = draw_pairs(identities)
    outcomes = [a == b for index, a in enumerate(labels) for b in labels[:index]]
    assert same.tolist() == [True, False] * min(outcomes.count(True), outcomes.count(False))
    assert ((identities[pairs[:, 0]] == identities[pairs[:, 1]]) == same).all()
    assert len({frozenset(pair) for pair in pairs.tolist() if pair[0] != pair[1]}) == len(pairs)


def test_one_much_photographed_person_leaves_room_for_the_others():
    identities = np.repeat(np.arange(101), [5000] + [4] * 100)
    pairs, same = draw_pairs(identities)
    assert np.bincount(identities[pairs[same, 0]]).tolist() == [2400] + [6] * 100
