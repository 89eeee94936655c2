"""The search, and the threshold."""

import numpy as np
import pytest

from fulgurite.recipes.face.gallery import index as module
from fulgurite.recipes.face.gallery.index import Index
from fulgurite.recipes.face.gallery.threshold import MIN_PEOPLE, fit_tail


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def random_rows(count, size=64, seed=0):
    return unit(np.random.default_rng(seed).normal(size=(count, size)))


def index_of(rows, people=None):
    index = Index(rows.shape[1])
    index.add([str(each) for each in people or range(len(rows))], rows, np.zeros(len(rows), np.int64))
    return index


@pytest.mark.parametrize("k", [1, 4, 12])
def test_the_search_is_exact_over_blocks_chunks_and_removals(k, monkeypatch):
    monkeypatch.setattr(module, "_ROWS", 7)
    monkeypatch.setattr(module, "_QUERIES", 4)
    rows, queries, names = random_rows(60), random_rows(10, seed=1), np.arange(60) * 7 % 13
    index = Index(64)
    for part in np.split(np.arange(60), [2, 5, 40]):
        index.add([str(name) for name in names[part]], rows[part], np.zeros(len(part), np.int64))
    assert index.remove("7") == 5 and len(index) == 55

    people, scores = index.search(queries, k)
    plain = np.stack([(queries @ rows[names == int(name)].T).max(1) for name in index.names], 1)
    np.testing.assert_array_equal(people, np.argsort(-plain)[:, :k])
    np.testing.assert_allclose(scores, -np.sort(-plain)[:, :k], atol=1e-6)
    np.testing.assert_array_equal(index.search(queries, without=people[:, 0])[0], np.argsort(-plain)[:, 1:2])
    np.testing.assert_array_equal(index.embeddings(np.array([0, 4, 5, 59])), rows[[0, 4, 5, 59]])


@pytest.mark.parametrize("rate", [0.1, 0.01])
@pytest.mark.parametrize("people", [50, 400])
def test_about_the_asked_share_of_strangers_pass(people, rate):
    strangers, galleries = random_rows(2000), [random_rows(people, seed=seed) for seed in range(1, 7)]
    passing = [(strangers @ rows.T).max(1) > fit_tail(index_of(rows)).threshold(rate) for rows in galleries]
    assert rate / 10 < np.mean(passing) < 1.3 * rate


def test_the_threshold_rises_with_the_people_and_their_photos():
    rows = random_rows(1500)
    galleries = index_of(rows[:50]), index_of(rows[:250], [*range(50)] * 5), index_of(rows)
    few, with_more_photos, many = (fit_tail(index).threshold(0.01) for index in galleries)
    assert few < with_more_photos < many < 1


def test_one_person_under_two_names_hardly_moves_it():
    rows = random_rows(100)
    plain, doubled = (
        fit_tail(index_of(each)).threshold(0.01) for each in (rows, np.vstack([rows, rows[:2]]))
    )
    assert doubled == pytest.approx(plain, abs=0.02)


def test_a_model_that_tells_nobody_apart_names_nobody():
    assert fit_tail(index_of(unit(np.ones((30, 4))))).threshold(0.01) == 1


def test_many_photos_of_few_people_give_no_estimate():
    assert fit_tail(index_of(random_rows(10 * (MIN_PEOPLE - 1)), [*range(MIN_PEOPLE - 1)] * 10)) is None
