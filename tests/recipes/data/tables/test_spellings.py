"""Labels that are one class however they are typed, and labels whose case is meant."""

import unicodedata
from collections import Counter

import pytest

from fulgurite.recipes.data.tables.spellings import match_classes, merge_spellings
from fulgurite.recipes.errors import UserError

NFD = unicodedata.normalize("NFD", "crème")


def classes(labels, known=()):
    merged = merge_spellings(Counter(labels), "list.txt", known)
    return [merged[label] for label in labels]


@pytest.mark.parametrize(
    "labels",
    [
        ["crème", NFD],
        ["Tea", "tea", "TEA", "Tea"],
        ["green tea", "Green  Tea", "green\xa0tea", "Green tea."],
        ["iPhone", "iphone", "iPhone"],
        ["t-shirt", "T-shirt"],
        ["no", "No"],
        ["чай", "Чай"],
        ["茶", "茶."],
    ],
)
def test_spellings_of_one_label_take_the_commonest(labels):
    assert classes([*labels, labels[0], "other"]) == [labels[0]] * (len(labels) + 1) + ["other"]


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "A"],
        ["a", *"AAAAAAAA", "b", "B", "7"],
        ["é", "É", "ω", "Ω"],
        ["letter_a", "letter_A"],
        ["\\delta", "\\Delta", "\\sum"],
        ["2", "²", ".", ","],
        [NFD, "tea"],
    ],
)
def test_case_that_is_meant_stays(labels):
    assert classes(labels) == labels


@pytest.mark.parametrize(
    "labels",
    [[*"AAAAAAAABBBB", "a"], ["Co", "CO"], ["aB3x", "Ab3X"], ["a", "A", "b", "B", "the", "The"]],
)
def test_unclear_case_is_asked_about(labels):
    with pytest.raises(UserError, match=f"list.txt has the labels .*{labels[-1]!r}"):
        classes(labels)


def test_a_checkpoints_classes_stay_apart_and_keep_their_names():
    known = ["Tea", "tea", NFD, "Milk"]
    labels = ["Tea", "tea", "tea", "crème", "milk", "milk", "Milk"]
    assert classes(labels, known) == ["Tea", "tea", "tea", NFD, "Milk", "Milk", "Milk"]
    with pytest.raises(UserError, match="'TEA'"):
        classes(["Tea", "tea", "TEA"], known)


def test_labels_match_a_models_classes():
    model = ["A", "Milk", "Tea", "crème", "tea"]
    assert match_classes(["tea", "Tea", NFD, "milk", "a", "oat"], model, "val") == [4, 2, 3, 1, None, None]
    assert match_classes(["Milk", "milk"], model, "val") == [1, None]
    with pytest.raises(UserError, match="both 'Tea' and 'tea'"):
        match_classes(["TEA"], model, "val")
