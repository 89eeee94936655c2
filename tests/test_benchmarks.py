import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

import bench
import charts
import timing
from results import BENCHMARKS, Results, Row, load, load_all, three_digits
from tables import CHARTED, table, with_tables


def made_up(*rows):
    return Results("Some GPU", 4, {"torch": "2.0"}, finished=True, rows=list(rows))


def contest_on(work):
    return [
        Row(work, "Slow peer", 8.0, 1.5, 0.25),
        Row(work, "Broken peer", error="ImportError: not here"),
        Row(work, "Quick peer", 3.0, 1.0, 12.0),
        Row(work, "Fulgurite", 2.0, 0.5, 1.0),
    ]


def cells(markdown):
    head, _, *body = (line[2:-2].split(" | ") for line in markdown.splitlines() if line.startswith("|"))
    return [dict(zip(head, row, strict=True)) for row in body]


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A stand-in for docs/, with results for the head alone."""
    for name, path in {"DOCS": "", "DATA": "benchmarks", "PAGE": "benchmarks.md"}.items():
        monkeypatch.setattr(bench, name, tmp_path / "docs" / path)
    made_up(*contest_on("9 classes")).save(bench.DATA / "head.json")
    bench.PAGE.write_text("A\n<!-- head -->\nold\n<!-- /head -->\nB\n<!-- step -->\nkept\n<!-- /step -->\n")
    return bench.DOCS


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.07123, "0.0712"), (6.7, "6.70"), (9.996, "10.0"), (219.8, "220"), (1018.9, "1,019"), (0, "0.00")],
)
def test_figures_have_three_digits(value, text):
    assert three_digits(value) == text


def test_results_survive_their_file(tmp_path):
    results = made_up(*contest_on("8×8²"))
    results.save(tmp_path / "new" / "head.json")
    assert load_all(tmp_path / "new") == {"head": results}


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 99}'])
def test_a_foreign_file_is_refused_by_name(tmp_path, text):
    (tmp_path / "head.json").write_text(text)
    with pytest.raises(ValueError, match=r"Cannot read .*head\.json"):
        load_all(tmp_path)


def test_a_table_compares_within_each_work():
    rows = cells(table(made_up(*contest_on("Small"), Row("Huge", "Fulgurite", 50.0, images=100))))
    assert [row["Work"] for row in rows] == ["Small", "", "", "", "Huge"]
    assert [row["ms"] for row in rows] == ["8.00", "failed", "3.00", "2.00", "50.0"]
    assert [row["Against the first"] for row in rows] == ["", "", "2.67×", "4.00×", ""]
    assert [row["Against the best peer"] for row in rows] == ["", "", "", "1.50×", ""]
    assert [row["First call, s"] for row in rows] == ["0.25", "", "12.00", "1.00", ""]
    assert rows[-1]["Images a second"] == "2,000"
    assert not any("CPU" in column for column in rows[0])


def test_a_table_names_its_machine_and_admits_an_early_end():
    results = made_up(*contest_on("Small"))
    assert table(results).endswith("Some GPU, 4 CPU cores, torch 2.0.")
    assert table(replace(results, finished=False)).endswith("The run ended early.")


def test_a_page_needs_both_markers():
    with pytest.raises(ValueError, match="<!-- /head -->"):
        with_tables("<!-- head -->\nthe rest of the page", {"head": made_up()})


def test_bars_have_their_values_and_ours_stand_out():
    (axes,) = charts.chart(made_up(*contest_on("Small"))).axes
    assert [bar.get_width() for bar in axes.patches] == [8, 0, 3, 2]
    assert {"8.00 ms", "failed", "Quick peer"} <= {text.get_text() for text in axes.texts}
    *peers, ours = (bar.get_facecolor() for bar in axes.patches)
    assert len(set(peers)) == 1 and ours not in peers


def test_the_overview_takes_the_largest_head_that_peers_ran():
    results = made_up(*contest_on("First"), *contest_on("Second"), Row("Alone", "Fulgurite", 1.0))
    figure = charts.overview(dict.fromkeys(BENCHMARKS, results))
    assert [axes.get_title("left").split("\n")[1] for axes in figure.axes] == ["First", "Second", "First"]


def test_redrawing_changes_only_what_was_measured_and_repeats_itself(docs):
    assert bench.main(["--draw"]) == 0
    drawn, page = contents(docs), bench.PAGE.read_text(encoding="utf-8")
    assert set(drawn) == {"benchmarks.md", "head.json", "head.svg", "overview.svg"}
    assert ElementTree.fromstring(drawn["head.svg"]).tag.endswith("svg")
    assert page.startswith("A\n") and page.endswith("B\n<!-- step -->\nkept\n<!-- /step -->\n")
    assert "old" not in page and "(benchmarks/head.svg)" in page and len(cells(page)) == 4
    assert bench.main(["--draw"]) == 0
    assert contents(docs) == drawn


def test_redrawing_without_data_says_so(tmp_path, capsys):
    assert bench.main(["--draw", "--data", str(tmp_path)]) == 1
    assert "There are no results in" in capsys.readouterr().err


@pytest.mark.parametrize(("seconds", "fewest", "most"), [(1e-4, 3000, 4000), (0.2, 6, 6)])
def test_the_calls_follow_from_the_budget(monkeypatch, seconds, fewest, most):
    calls = []
    monkeypatch.setattr(timing, "synchronized_clock", lambda: len(calls) * seconds + 5 * bool(calls))
    figures = timing.measure(lambda: calls.append(None), budget=0.3)
    assert figures["ms"] == pytest.approx(1000 * seconds)
    assert figures["first_call_s"] == pytest.approx(5 + seconds)
    assert fewest <= len(calls) <= most


def test_toy_runs_stay_out_of_the_docs(docs, capsys):
    with pytest.raises(SystemExit):
        bench.main(["--toy", "--data", str(docs / "benchmarks")])
    assert "never writes into" in capsys.readouterr().err


@pytest.mark.slow
def test_a_toy_run_outlives_a_failing_contender(docs, tmp_path, monkeypatch, capsys):
    (tmp_path / "kornia.py").write_text("raise ImportError('broken on purpose')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("FULGURITE_BACKEND", raising=False)
    before, data = contents(docs), tmp_path / "data"
    assert bench.main(["augment", "--toy", "--data", str(data), "--skip", "compile", "noise"]) == 1

    assert "FAILED: augment: Affine, 4×3×32²: Kornia: ImportError" in capsys.readouterr().err
    results = load(data / "augment.json")
    assert results.finished and results.toy and results.device == "CPU" and "torch" in results.versions
    measured = [row.contender for row in results.rows if row.ms and row.first_call_s]
    assert measured == ["Plain torch", "torchvision v2, one draw", "Fulgurite"] * 2
    assert set(contents(data)) == {"augment.json", "augment.svg", "overview.svg", "tables.md"}
    assert contents(docs) == before


def test_a_benchmark_that_dies_costs_only_its_own_rows(docs, tmp_path, monkeypatch, capsys):
    saved = json.loads((bench.DATA / "head.json").read_text(encoding="utf-8"))
    script = """import json, os, sys
print("ready", flush=True)
input()
assert not os.path.exists(cache := os.environ["TRITON_CACHE_DIR"])
os.makedirs(cache)
with open(sys.argv[2].removeprefix("--json="), "w") as file:
    json.dump({saved}, file)
sys.exit({status})
"""
    scripts = {
        "head": "import sys; sys.exit(7)",
        "wsddn": script.format(saved={**saved, "rows": saved["rows"][:1], "finished": False}, status=9),
        "step": script.format(saved={**saved, "rows": saved["rows"][2:]}, status=0),
    }
    for name, source in scripts.items():
        (tmp_path / f"bench_{name}.py").write_text(source, encoding="utf-8")
    monkeypatch.setattr(bench, "SCRIPTS", tmp_path)

    assert bench.main([*scripts, "--no-draw"]) == 1
    assert capsys.readouterr().err.splitlines() == [
        "FAILED: head: it ended with status 7 and measured nothing",
        "FAILED: wsddn: it ended with status 9 after 1 rows",
    ]
    rows = {name: len(results.rows) for name, results in load_all(bench.DATA).items()}
    assert rows == {"head": 4, "wsddn": 1, "step": 2}


def test_the_runner_starts_without_matplotlib_or_torch():
    code = "import bench, sys; sys.exit(sorted({'matplotlib', 'torch'} & set(sys.modules)) or None)"
    assert subprocess.run([sys.executable, "-c", code], cwd=bench.SCRIPTS).returncode == 0


def test_the_docs_show_the_committed_data():
    page, measured = bench.PAGE.read_text(encoding="utf-8"), load_all(bench.DATA)
    assert all(page.count(f"<!-- {end}{name} -->") == 1 for name in BENCHMARKS for end in ("", "/"))
    assert {path.stem for path in bench.DATA.glob("*.json")} == set(measured)
    assert with_tables(page, measured) == page, "run `make charts`"
    for name, results in measured.items():
        assert results.finished and not results.toy and not any(row.error for row in results.rows), name
        assert name not in CHARTED or (bench.DATA / f"{name}.svg").exists()
