import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

import pytest

from fulgurite.recipes import Component, UserError, setting
from fulgurite.recipes.config.validation import checked, validate
from fulgurite.recipes.settings import Marks, Size


@pytest.mark.parametrize(
    ("value", "hint", "expected"),
    [
        (3, float, 3.0),
        (3, int | float, 3),
        ("3", str | int, "3"),
        (None, int | None, None),
        ([2, 3], Size, [2, 3]),
        ([1, 2], Sequence[float], [1.0, 2.0]),
        ("pad", Literal["crop", "pad"], "pad"),
        ({"a": 1}, Any, {"a": 1}),
        ({"a": 1}, TypedDict("Options", {"a": int}), {"a": 1}),
        ("photos", Path | None, "photos"),
        ([1, "a"], tuple[float, str], [1.0, "a"]),
    ],
)
def test_a_value_takes_the_first_type_that_holds_it(value, hint, expected):
    assert repr(checked("key", value, hint)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "hint", "bounds", "words"),
    [
        (2.5, int, {}, "a whole number"),
        (True, int, {}, "a whole number"),
        ("3", int | None, {}, "a whole number or null"),
        (3, str, {}, "text"),
        (3, dict[str, int], {}, "dict[str, int]"),
        ([1, 2], tuple[int, str], {}, "a list of 2: a whole number, then text"),
        ("yes", bool, {}, "true or false"),
        (None, float, {}, "a number"),
        (math.nan, float, {}, "a number"),
        (math.inf, float, {}, "a number that is finite"),
        ([1, 2, 3], Size, {}, "a whole number or a list of 2, each a whole number"),
        (["a"], list[float], {}, "a list, each a number"),
        ("fit", Literal["crop", "pad"], {}, "one of crop, pad"),
        (0, float, {"above": 0, "at_most": 1}, "above 0 and at most 1"),
        (1, int, {"below": 1}, "below 1"),
        ([4, 0], Size, {"at_least": 1}, "at least 1"),
        (-1, float, {"at_least": 0, "at_most": math.inf}, "at least 0"),
    ],
)
def test_a_refusal_says_what_would_do(value, hint, bounds, words):
    with pytest.raises(UserError, match=rf"^key=.* must be {re.escape(words)}\.$"):
        checked("key", value, hint, bounds)


@dataclass
class Timer:
    minutes: float = setting(at_least=0, at_most=math.inf)


@dataclass
class Settings:
    timer: Timer = setting()  # noqa: RUF009
    net: Component = setting(within={"width": Marks(type=int, at_least=1)})  # noqa: RUF009


def test_sections_are_checked_and_converted_in_place():
    config = {"timer": {"minutes": 2}, "net": {"other": "left alone"}}
    validate(config, Settings)
    assert repr(config) == repr({"timer": {"minutes": 2.0}, "net": {"other": "left alone"}})
    validate(config | {"timer": {"minutes": math.inf}}, Settings)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"timer": {}}, "timer.minutes has no value"),
        ({"timer": 3}, "timer=3 would replace a whole section"),
        ({"net": None}, "net=None would replace a whole section"),
        ({"net": {"width": 0}}, "net.width=0 must be at least 1"),
        ({"net": {"width": "wide"}}, "net.width=wide must be a whole number"),
    ],
)
def test_a_mistake_in_a_section_is_named(change, words):
    with pytest.raises(UserError, match=words):
        validate({"timer": {"minutes": 1}, "net": {}} | change, Settings)
