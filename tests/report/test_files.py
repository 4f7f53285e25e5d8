"""--accel-report, and JUnit properties."""

import csv
import json
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from documents import HOSTILE, entry, gate
from markdown_it import MarkdownIt

from pytest_accelbench.errors import BadValue
from pytest_accelbench.report import files, markdown, records
from pytest_accelbench.report.cells import printable
from pytest_accelbench.report.runs import read_run

SOURCE = Path(__file__).parent / "samples" / "two_cases.py"


@pytest.mark.parametrize("how", [[], ["-n2"], ["--accel-isolate"]])
def test_every_format_is_written_once(run, pytester, how):
    names = ["a.md", "a.csv", "a.json", "a.HTML"]
    run(SOURCE, *how, *(f"--accel-report=new folder/{name}" for name in names)).passes(2)
    folder = pytester.path / "new folder"
    assert {each.name for each in folder.iterdir()} == set(names)
    assert "| `test_a[cpu-fwd-fp32-eager]` | 2 ms ±0.0% |" in (folder / "a.md").read_text()
    assert "Passed: 3 benchmarks" in (folder / "a.HTML").read_text()
    rows = {row["id"]: row for row in csv.DictReader((folder / "a.csv").read_text().splitlines())}
    row = rows["test_it.py::test_a[cpu-fwd-fp32-eager]"]
    assert (float(row["median"]), row["peak_memory"], row["tflops"]) == (pytest.approx(0.002), "1024", "")
    report = json.loads((folder / "a.json").read_text())
    assert (report["passed"], {each["id"] for each in report["cases"]}) == (True, set(rows))


@pytest.mark.parametrize("how", [[], ["-n2"]])
def test_figures_are_junit_properties(run, pytester, how):
    run(SOURCE, *how, "--junitxml=out.xml")
    found = {each.get("name"): each.get("value") for each in ET.parse(pytester.path / "out.xml").iter("property")}
    assert float(found["accelbench.median"]) == pytest.approx(0.002)
    assert float(found["accelbench.two.speedup"]) == pytest.approx(2)
    assert found["accelbench.peak_memory"] == "1024"


@pytest.mark.parametrize(
    ("more", "flags", "problem"),
    [
        ("def test_c(): assert False", [], "failed: test_it.py::test_c"),
        ("def test_c(): raise KeyboardInterrupt", [], "The run was cut short, so these results are incomplete."),
        ("", ["--benchmark-disable"], "Nothing was measured."),
    ],
)
def test_a_report_is_green_only_if_the_run_was(run, pytester, more, flags, problem):
    pytester.makeini("[pytest]\naccel_report =\n  a.json, a.md\n  a.csv")
    run(SOURCE.read_text() + more, *flags)
    report = json.loads((pytester.path / "a.json").read_text())
    assert (report["passed"], report["problems"]) == (False, [problem])
    assert (pytester.path / "a.md").read_text().startswith("### accelbench: Failed")


@pytest.mark.parametrize("flag", ["--collect-only", "--fixtures", "--accel=gpu9"])
def test_a_run_that_never_starts_leaves_the_last_report(run, pytester, flag):
    (pytester.path / "a.md").write_text("the last")
    run(SOURCE, "--accel-report=a.md", flag)
    assert (pytester.path / "a.md").read_text() == "the last"


def test_what_cannot_be_written_is_refused_before_the_run(run, pytester, monkeypatch):
    pytester.mkdir("folder.md")
    run(SOURCE, "--accel-report=folder.md").refuses("is not a file")
    run(SOURCE, "--accel-report=same.json", "--benchmark-json=./same.json").refuses("would replace the results")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    run(SOURCE, "--accel-report=a.html").refuses("pip install matplotlib")


def test_a_path_that_goes_bad_during_the_run_loses_nothing_else(run, pytester):
    ran = run(
        SOURCE.read_text() + "def test_c(): open('later', 'w').close()",
        "--accel-report=later/a.md",
        "--accel-report=b.md",
    )
    assert (ran.status, len(ran.rows)) == (4, 3)
    assert "a.md cannot be written" in ran.output
    assert (pytester.path / "b.md").exists()


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    target, link, runs = tmp_path / "a.md", tmp_path / "link.md", [read_run({"benchmarks": [entry("a.py::test_a")]})]
    target.write_text("before")
    target.chmod(0o640)
    link.symlink_to(target)

    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_the_disk)
        with pytest.raises(BadValue, match="No space left"):
            files.write(str(link), runs)
    assert (target.read_text(), len(list(tmp_path.iterdir()))) == ("before", 2)
    files.write(str(link), runs)
    assert ("test_a" in target.read_text(), link.is_symlink(), target.stat().st_mode & 0o777) == (True, True, 0o640)


NAMES = [HOSTILE, "+1", "-1", "@A1", "\t=1", " =1", "a\\|b", "``", "_a_", "# a", "www.example.invalid"]


@pytest.mark.parametrize("name", NAMES)
def test_an_id_is_text_in_markdown(name):
    judged = entry(name, gate=gate("regressed", 0.1, reason=name, base=name, details=[name]), flags=[name])
    run = read_run({"benchmarks": [judged], "accelbench": {"schema": 1, "problems": [name]}}, name)
    for runs in ([run], [run, run]):
        blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown.render(runs))
        spans = [span for block in blocks for span in block.children or () if span.content != "regressed"]
        assert {span.type for span in spans} <= {"text", "code_inline", "strong_open", "strong_close"}
        assert printable(name) in [span.content for span in spans if span.type == "code_inline"]
        assert sum(block.type == "bullet_list_open" for block in blocks) == len(runs)
        assert all(block.content.startswith(("<details>", "</details>")) for block in blocks if "html" in block.type)


@pytest.mark.parametrize("name", NAMES)
def test_an_id_is_text_in_a_spreadsheet(name):
    text = records.as_csv([read_run({"benchmarks": [entry(name, gate=gate("improved", -0.1, reason=name))]})])
    (row,) = csv.DictReader(text.splitlines())
    for cell in (row["id"], row["reason"]):
        assert cell.removeprefix("'") == printable(name)
        assert cell.lstrip()[0] not in "=+-@"
    assert row["change"] == "-0.1"


@pytest.mark.parametrize(("now", "problems"), [("0.002", []), ("0.004", ["failed: --benchmark-compare-fail"])])
def test_a_report_is_not_green_when_pytest_benchmarks_own_gate_is_red(run, pytester, now, problems, monkeypatch):
    run(SOURCE, "--benchmark-save=before").passes(2)
    flags = "--benchmark-compare", "--benchmark-compare-fail=median:5%", "--benchmark-save=after"
    monkeypatch.setenv("COST", now)
    ran = run(SOURCE, *flags, "--accel-report=a.json", fresh=True)
    (saved,) = pytester.path.glob(".benchmarks/*/*_after.json")
    assert ran.status == len(problems), ran.output
    for about in json.loads((pytester.path / "a.json").read_text()), json.loads(saved.read_text())["accelbench"]:
        assert (about["passed"], about["problems"]) == (not problems, problems)
