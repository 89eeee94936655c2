"""Merge the spellings of a typed label into one class, and match labels to a model's classes."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from ...errors import UserError

log = logging.getLogger(__name__)

_WORD = re.compile(r"\\?[^\W\d_]+")  # with its backslash, as LaTeX's \delta and \Delta are letters too
_SHORT_WORDS = {"no", "ok", "tv", "up"}  # other pairs of letters may be symbols, as Co and CO are
_STRAY_SHARE = 0.25


@lru_cache(maxsize=2**16)
def fold(label: str) -> str:
    """Normalize a label for comparing: case-folded, in NFKC, with single spaces and no final stop."""
    folded = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return folded.removesuffix(".") or folded


def merge_spellings(counts: Mapping[str, int], source: object, known: Sequence[str] = ()) -> dict[str, str]:
    """The class that each typed label stands for, named by its commonest spelling.

    ``Tea`` and ``tea`` are one class, and ``A`` and ``a`` in a set of letters are two. The names of
    folders are classes as they stand, and are not for this function.
    ``counts`` says how often each was typed in ``source``. ``known`` classes, such as a checkpoint's, stay
    apart and keep their names. Two labels that may or may not be one class raise a ``UserError``.
    """
    forms: dict[str, Counter[str]] = defaultdict(Counter)  # labels that look the same on a screen
    for label, count in counts.items():
        forms[_visible(label)][label] = count
    totals = {form: labels.total() for form, labels in forms.items()}
    named = {form: _commonest(labels) for form, labels in forms.items()}
    classes = {_visible(name): name for name in known}
    named |= {form: classes[form] for form in named if form in classes}
    groups = [g for g in _by_fold(forms).values() if len(g) > 1 and not all(form in classes for form in g)]
    letters = [group for group in groups if _differ_in_letters(group)]
    words = [group for group in groups if not _differ_in_letters(group)]
    for group in letters:
        rarest, commonest = (pick(totals[form] for form in group) for pick in (min, max))
        if len(letters) == 1 and rarest < _STRAY_SHARE * commonest:
            raise _unclear(group, totals, source)
    is_careless = any(_is_one_word(group) for group in words)
    for group in words:
        kept = [form for form in group if form in classes]
        is_short = len(fold(group[0])) == 2
        if letters or len(kept) > 1 or not (_is_one_word(group) or (is_short and is_careless)):
            raise _unclear(group, totals, source)
        name = named[kept[0] if kept else _commonest({form: totals[form] for form in group})]
        named |= dict.fromkeys(group, name)
    if words:
        example = " and ".join(map(repr, words[0]))
        log.info("In %s, labels such as %s are one class. Classes spelt so: %d.", source, example, len(words))
    exact = set(known)
    return {label: label if label in exact else named[_visible(label)] for label in counts}


def match_classes(labels: Iterable[str], class_names: Sequence[str], source: object) -> list[int | None]:
    """Each label's index in ``class_names``, or None where it is none of them.

    Another spelling matches too, unless its case is meant: it is a letter, or ``labels`` hold both.
    They are the classes of the set ``source``: its folders' names, or what ``merge_spellings`` made of its
    labels. One that could be either of two classes raises a ``UserError``.
    """
    labels = list(labels)
    places = {_visible(name): place for place, name in enumerate(class_names)}
    places |= {name: place for place, name in enumerate(class_names)}
    classes, own = _by_fold(class_names), _by_fold(dict.fromkeys(map(_visible, labels)))

    def match(label: str) -> int | None:
        if (place := places.get(label, places.get(_visible(label)))) is not None:
            return place
        alike = classes.get(fold(label), [])
        if len(alike) > 1:
            raise UserError(
                f"{source} has the class {label!r}, and the model has both {alike[0]!r} and {alike[1]!r}.\n"
                "Spell it as the one that is meant."
            )
        if not alike or len(own[fold(label)]) > 1 or _differ_in_letters([label, alike[0]]):
            return None
        return places[alike[0]]

    return [match(label) for label in labels]


def _visible(label: str) -> str:
    return " ".join(unicodedata.normalize("NFC", label).split())


def _by_fold(labels: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for label in labels:
        groups[fold(label)].append(label)
    return groups


def _commonest(counts: Mapping[str, int]) -> str:
    return max(
        counts, key=lambda label: (counts[label], label == fold(label), label == _visible(label), label)
    )


def _differ_in_letters(spellings: Sequence[str]) -> bool:
    """Whether only single letters tell them apart, as in ``a`` and ``A``, or ``font_a`` and ``font_A``."""
    if all(len(_visible(spelling)) == 1 for spelling in spellings):
        return True
    words = [_WORD.findall(_visible(spelling)) for spelling in spellings]
    differing = [word for column in zip(*words, strict=False) if len(set(column)) > 1 for word in column]
    is_letter = all(len(word) == 1 or word.startswith("\\") for word in differing)
    starts_a_phrase = re.match(r"\w[ -][^\W\d_]{2}", spellings[0])  # T-shirt, X ray
    return bool(differing) and is_letter and not starts_a_phrase


def _is_one_word(spellings: Sequence[str]) -> bool:
    """Whether they are one word or phrase as people type it, and no codes such as ``aB3x`` and ``Ab3X``."""
    words = [_WORD.findall(spelling) for spelling in spellings]
    longest = max((len(word) for each in words for word in each), default=0)
    odd = sum(not all(word in (word.lower(), word.upper(), word.title()) for word in each) for each in words)
    if odd:
        return odd == 1 and longest > 3  # iPhone, iphone
    same_case = len({unicodedata.normalize("NFKC", "".join(each)) for each in words}) == 1
    return longest > 2 or same_case or fold(spellings[0]) in _SHORT_WORDS


def _unclear(group: Sequence[str], counts: Mapping[str, int], source: object) -> UserError:
    found = " and ".join(f"{form!r} ({counts[form]:,}×)" for form in group)
    return UserError(
        f"{source} has the labels {found}, which may or may not be one class.\n"
        "If they are, spell them alike. If not, give them names that differ in more than letter case."
    )
