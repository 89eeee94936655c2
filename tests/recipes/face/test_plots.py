import torch
from matplotlib.figure import Figure

from fulgurite.recipes.face import plots


def test_the_histograms_line_is_named_as_a_threshold(monkeypatch):
    axes = Figure().subplots()
    monkeypatch.setattr(plots, "chart", lambda draw: draw(axes))
    counts = plots.ScoreHistogram.of(torch.tensor([0.9, 0.1]), torch.tensor([True, False]))
    plots.histogram("all pairs", counts, 0.312)
    (line,) = axes.lines
    assert line.get_xdata() == [0.312] * 2 and line.get_label() == "pair list's threshold (cosine 0.312)"


def test_the_roc_separates_crowded_scores():
    counts = plots.ScoreHistogram.of(
        torch.tensor([0.99995, 0.9999, 0.9998]), torch.tensor([True, True, False])
    )
    assert (0, 1) in zip(*counts.rates(), strict=True)


def test_a_cosine_gets_more_digits_near_one():
    written = [plots.format_cosine(cosine) for cosine in (-0.5, 0.3124, 0.99875, 1)]
    assert written == ["-0.500", "0.312", "0.99875", "1.00000000"]
