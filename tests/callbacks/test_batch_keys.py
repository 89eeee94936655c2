import copy
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulgurite.callbacks.batch_keys import MissingKeyError, read, replace

Named = namedtuple("Named", "image label")


@dataclass(frozen=True, slots=True)
class Frozen:
    image: object
    label: object
    derived: list = field(init=False, default_factory=list)


class Attributes(dict):
    def __init__(self, *args):
        super().__init__(*args)
        self.__dict__ = self


HOLDERS = [
    (lambda x: (x, "label"), 0),
    (lambda x: ["label", x], -1),
    (lambda x: ["label", x], "1"),
    (lambda x: Named(x, "label"), 0),
    (lambda x: Named(x, "label"), "image"),
    (lambda x: {"image": x, "label": 1}, "image"),
    (lambda x: {7: x}, 7),
    (lambda x: OrderedDict(image=x, label=1), "image"),
    (lambda x: defaultdict(list, image=x), "image"),
    (lambda x: UserDict(image=x), "image"),
    (lambda x: MappingProxyType({"image": x}), "image"),
    (lambda x: Frozen(x, "label"), "image"),
]


@given(st.lists(st.sampled_from(HOLDERS), min_size=1, max_size=3))
def test_any_nesting_is_rebuilt_and_the_original_kept(holders):
    def nest(value):
        for wrap, _ in reversed(holders):
            value = wrap(value)
        return value

    key = ".".join(str(step) for _, step in holders)
    batch = nest("old")
    assert read(batch, key) == "old"
    assert repr(replace(batch, key, "new")) == repr(nest("new"))
    assert repr(batch) == repr(nest("old"))


@pytest.mark.parametrize(("wrap", "key"), HOLDERS)
def test_each_holder_keeps_its_type(wrap, key):
    batch = wrap("old")
    result = replace(batch, key, "new")
    assert (type(result), result, batch) == (type(batch), wrap("new"), wrap("old"))


def test_a_dict_with_attributes_shows_the_new_value_both_ways():
    result = replace(Attributes({"image": "old"}), "image", "new")
    assert result.image == result["image"] == "new"


def test_a_name_with_a_dot_is_not_a_path():
    assert replace({"a.b": 1, "a": {"b": 2}}, "a.b", 3) == {"a.b": 3, "a": {"b": 2}}


def test_a_name_reaches_into_every_record():
    batch = ("images", ({"boxes": 1, "id": 5}, {"boxes": 2, "id": 6}))
    before = copy.deepcopy(batch)
    assert read(batch, "1.boxes") == [1, 2]
    assert replace(batch, "1.boxes", [3, 4]) == ("images", ({"boxes": 3, "id": 5}, {"boxes": 4, "id": 6}))
    assert batch == before


@pytest.mark.parametrize(
    ("batch", "key", "message"),
    [
        ({"image": 1}, 0, r"no 0 in a dict that has the keys \['image'\]"),
        (defaultdict(list), "image", "no 'image'"),
        ((1, 2), 2, "has 2 entries"),
        ((1, 2), "image", "no 'image' in a tuple"),
        (Named(1, 2), "img", r"fields \['image', 'label'\]"),
        (Frozen(1, 2), 0, r"fields \['image', 'label', 'derived'\]"),
        ((1, [{"boxes": 1}, {"id": 1}]), "1.boxes", r"keys \['id'\]"),
        ((1, 2), "1.boxes", "no tuple, list, mapping or dataclass"),
    ],
)
def test_a_missing_key_shows_what_there_is(batch, key, message):
    with pytest.raises(MissingKeyError, match=message):
        read(batch, key)
