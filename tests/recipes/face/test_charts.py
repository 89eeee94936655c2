import torch
from matplotlib.figure import Figure

from fulgurite.recipes.face import charts


def test_the_histograms_line_is_named_as_a_threshold(monkeypatch):
    axes = Figure().subplots()
    monkeypatch.setattr(charts, "chart", lambda draw: draw(axes))
    counts = charts.ScoreCounts.of(torch.tensor([0.9, 0.1]), torch.tensor([True, False]))
    charts.histogram("all pairs", counts, 0.312)
    (line,) = axes.lines
    assert line.get_xdata() == [0.312] * 2 and line.get_label() == "pair list's threshold (cosine 0.312)"
