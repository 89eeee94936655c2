import pytest
import torch
from torch.nn.functional import normalize

from fulgurite.metrics.retrieval import rank_matches
from fulgurite.recipes.data.loading.image_sets import CachedImages
from fulgurite.recipes.face import mistakes
from fulgurite.recipes.face.metrics import Scorer
from fulgurite.recipes.face.validation.retrieval import Retrieval, Side
from fulgurite.recipes.face.validation.sets import Part, ValidationSet
from fulgurite.recipes.face.verification import Verification


@pytest.fixture(autouse=True)
def _sheets_as_text(_without_charts, monkeypatch):
    """A sheet becomes its title, and each tile's row with its caption."""

    def sheet(title, tiles, captions, columns):
        return title, [x if x is None else (x.item(0), *c) for x, c in zip(tiles, captions, strict=True)]

    monkeypatch.setattr(mistakes, "captioned_sheet", sheet)


def part(start, stop):
    """Each image's pixels are its row."""
    pixels = torch.arange(start, stop, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 2, 2, 3)
    return Part.plain(CachedImages(pixels, torch.arange(stop - start)), start)


def plots(measured, degrees, count):
    angles = torch.tensor(degrees).deg2rad()
    embeddings = torch.stack([angles.cos(), angles.sin()], 1).nan_to_num()
    return Scorer(fars=[0.5], max_images=9, mistakes=count).score_sets([measured], [embeddings]).plots


def test_the_worst_pairs_are_drawn_with_each_image_once():
    degrees = [0, 5, 10, 90, 100, 170, 175, torch.nan]
    same = [(0, 3), (0, 1), (3, 4), (5, 6), (0, 7)]
    different = [(1, 2), (0, 2), (4, 5), (0, 5), (1, 6), (2, 6), (2, 7)]
    names = [f"folder/{row}.png" for row in range(8)]
    listed = Verification(names, None, torch.tensor(same + different), torch.arange(12) < 5)
    measured = ValidationSet("lfw", listed, [part(0, 8)])
    drawn = plots(measured, degrees, 2)
    title, cells = drawn["lfw_false_matches"]()
    assert title.startswith("1 of 6 different pairs are accepted")
    assert [cell[0] for cell in cells] == [1, 2, 4, 5]
    assert cells[0] == (1, "FALSE MATCH, 0.99619", "folder", "1.png")
    assert cells[2][1] == "rightly rejected, 0.342"
    title, cells = drawn["lfw_misses"]()
    assert title.startswith("2 of 4 same pairs are rejected")
    assert [cell[0] for cell in cells] == [0, 3, 5, 6] and cells[0][1].startswith("MISS")
    assert plots(measured, degrees, 0).keys() == {"lfw_roc", "lfw_scores"}


def test_a_querys_row_skips_its_own_view_and_ends_with_its_first_match():
    query = Side(torch.arange(3), torch.tensor([1, 0, 0]), torch.tensor([20, 0, 21]))
    gallery = Side(torch.arange(3, 11), torch.tensor([0, 1, 1, 1, 1, 1, 1, 0]), torch.arange(8))
    search = Retrieval(query, gallery, [f"{row}.png" for row in range(11)])
    measured = ValidationSet("", search, [part(0, 3), part(3, 11)])
    title, cells = plots(measured, [12, 0, torch.nan, *range(0, 80, 10)], 12)["worst_queries"]()
    assert title.startswith("1 of 2 queries find a wrong image first")
    assert [cell and cell[0] for cell in cells] == [1, 4, 5, 6, 7, 8, 10, 0, 4, 5, 3, 6, 7, None]
    assert (cells[1][1], cells[6][1:]) == ("1. wrong, 0.9848", ("7. MATCH, 0.342", "10.png"))


def test_ranks_are_those_of_the_metric_with_ties_and_in_chunks(monkeypatch):
    monkeypatch.setattr(mistakes, "_CHUNK_SCORES", 200)
    embeddings = normalize(torch.randint(2, (60, 4), generator=torch.Generator().manual_seed(0)) - 0.5)
    side = Side(torch.arange(60), torch.arange(60) % 10, torch.arange(60) % 30)
    expected, _ = rank_matches(*[(embeddings, side.labels, side.views)] * 2)
    assert torch.equal(mistakes.first_matches(embeddings, side, side)[0], expected)
