"""The user's own figures, from the test to every report."""

import base64
import csv
import json

import pytest
import torch
from documents import entry

from pytest_accelbench import AccelError, cli
from pytest_accelbench.errors import BadValue
from pytest_accelbench.measure.tracking import tracked
from pytest_accelbench.report import records, sweeps
from pytest_accelbench.report.runs import CaseResult, read_run

FLAGS = "--benchmark-timer=scripted.clock", "-W", "error::pytest_benchmark.logger.PytestBenchmarkWarning"


def test_tracked_figures_are_shown_saved_and_reported(run, pytester, capsys, sample):
    ran = run(sample("tracked"), *FLAGS, "--benchmark-save=all", "--accel-report=r.csv").passes(3)
    assert "12,345,678 B" in ran.output
    assert ran.figures("test_timed")["tracked"]["accuracy"]["value"] == 0.875
    assert not [name for name in ran.rows if "untimed" in name]  # pytest-benchmark gets no made-up time.
    rows = {row["id"].partition("::")[2]: row for row in csv.DictReader((pytester.path / "r.csv").open())}
    assert {
        name.replace("[cpu-fwd-fp32-eager]", ""): (row["accuracy"], row["'=size"]) for name, row in rows.items()
    } == {
        "test_timed": ("0.875", ""),
        "test_untimed": ("", "12345678.0"),
        "test_compared": ("-0.5", ""),
        "test_compared::a": ("", ""),
        "test_compared::b": ("", ""),
    }

    (saved,) = pytester.path.glob(".benchmarks/*/*_all.json")
    assert cli.main(["report", str(saved), str(saved), "-o", "both.md"]) == 0
    assert cli.main(["report", str(saved), "-o", "r.json", "-o", "r.md", "-o", "r.html"]) == 0
    for text in (
        capsys.readouterr().out,
        *((pytester.path / name).read_text() for name in ("r.md", "both.md", "r.html")),
    ):
        assert "12,345,678 B" in text
    cases = json.loads((pytester.path / "r.json").read_text())["cases"]
    (untimed,) = [case for case in cases if "untimed" in case["id"]]
    assert (untimed["median"], untimed["tracked"]) == (
        None,
        {"=size": {"value": 12345678, "better": "lower", "unit": "B", "threshold": None}},
    )


def test_a_run_that_only_tracks_passes_and_is_saved(run, pytester, capsys, sample):
    run(sample("tracked"), *FLAGS, "-k", "untimed", "--benchmark-save=only", "--accel-table").passes(1)
    (saved,) = pytester.path.glob(".benchmarks/*/*_only.json")
    assert cli.main(["report", str(saved)]) == 0
    assert "Passed: 1 benchmark" in capsys.readouterr().out


def test_a_figure_tracked_too_late_to_be_reported_is_refused(run, sample):
    run(sample("tracked_late")).fails("test_it", "track('late'): the test has ended")


def test_a_row_that_only_tracks_has_its_threads(run, pytester):
    source = "def test_it(accelbench): accelbench.track('f1', 1)"
    run(source, "--accel-threads=1,2", "--accel-report=r.json").passes(2)
    assert [case["threads"] for case in json.loads((pytester.path / "r.json").read_text())["cases"]] == [1, 2]


@pytest.mark.filterwarnings("error")
def test_a_name_outside_matplotlibs_font_is_charted_without_a_warning():
    rows = [entry(f"a.py::a[{n}]", params={"n": n}, tracked={"精度 सटीकता": {"value": n}}) for n in (1, 2)]
    _, sweep = sweeps.find([read_run({"benchmarks": rows})])
    assert "精度 सटीकता" in base64.b64decode(sweeps.chart(sweep).partition(",")[2]).decode()


def test_nan_is_refused(accelbench):
    with pytest.raises(AccelError, match=r"track\('loss'\): the value is NaN"):
        accelbench.track("loss", torch.tensor(0.0) / 0, better="lower")
    accelbench.track("loss", 0)  # A test that takes the fixture must measure something.


@pytest.mark.parametrize(
    ("given", "phrase"),
    [
        ({"value": float("-inf")}, "too large"),
        ({"value": 10**400}, "too large"),
        ({"value": "0.9"}, "one number, not a str"),
        ({"value": [1, 2]}, "one number, not a list"),
        ({"name": "Time"}, "accelbench's own. Choose any but accepted, base,"),
        ({"name": ""}, "the name comes first"),
        ({"taken": ["f1"]}, "tracked it already"),
        ({"better": "up"}, "choose from higher, lower"),
        ({"threshold": 5}, "such as 5%"),
    ],
)
def test_a_bad_figure_is_refused(given, phrase):
    with pytest.raises(BadValue, match=phrase):
        tracked(**{"name": "f1", "value": 1, "better": None, "unit": "", "threshold": None, "taken": (), **given})


def test_no_tracked_name_can_take_a_column_of_ours():
    for name in ("id", "run", *records.flat(CaseResult(""))):
        with pytest.raises(BadValue, match="accelbench's own"):
            tracked(name, 1, None, "", None, ())
