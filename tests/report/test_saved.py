"""`accelbench report`."""

import json
import sys
from pathlib import Path

import pytest
from documents import HOSTILE, entry, save

from pytest_accelbench import cli
from pytest_accelbench.report import saved

pytestmark = pytest.mark.versions

SCHEMA_1 = Path(__file__).parent / "data" / "schema-1.json"


@pytest.fixture
def report(capsys):
    def report(*args):
        status = cli.main(["report", *map(str, args)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return report


def test_our_files_and_pytest_benchmarks_open_in_both_commands(run, pytester):
    source = "@pytest.mark.benchmark(timer=scripted.clock)\ndef test_a({}): {}"
    run(source.format("accelbench", "accelbench(spend, 0.002)"), "--benchmark-save=ours").passes(1)
    source = source.format("benchmark", "benchmark.pedantic(spend, (0.002,), rounds=3)")
    run(source, "-p", "no:accelbench", "--benchmark-save=plain").passes(1)
    files = sorted(map(str, pytester.path.glob(".benchmarks/*/*.json")))
    theirs = pytester.run(sys.executable, "-m", "pytest_benchmark", "compare", *files)
    theirs.stdout.fnmatch_lines_random(["test_a?cpu-fwd-fp32-eager? (0001_ours) *", "test_a (0002_plain) *"])
    pytester.makepyfile(torch="raise SystemExit('torch was imported')")
    main = "from pytest_accelbench.cli import main; raise SystemExit(main())"
    ours = pytester.run(sys.executable, "-c", main, "report", *files, "-o", "both.html")
    assert ours.ret == 0, ours.stderr.str()
    ours.stdout.fnmatch_lines(
        ["time * 0001_ours * 0002_plain", "  ?cpu-fwd-fp32-eager? * 2 ms ±0.0%", "  test_a * 2 ms"]
    )


def test_a_run_saved_in_schema_1_opens_whole(report, tmp_path):
    status, output = report(SCHEMA_1, "-v", "-o", tmp_path / "out.json", "-o", tmp_path / "out.html")
    assert status == 0
    assert "Failed: 1 regressed, 2 unchanged" in output
    assert "::fast 1 ms ±0.0% 2.00x ±0.0%" in output
    worst = json.loads((tmp_path / "out.json").read_text())["cases"][0]
    assert (worst["id"], worst["fails"], worst["change"]) == ("test_it.py::test_plain", True, pytest.approx(0.5))


def test_runs_stand_side_by_side(report, tmp_path):
    before = save(tmp_path / "before.json", entry("a.py::same"), entry("a.py::gone"), entry("a.py::grown", inputs="1"))
    after = save(tmp_path / "after.json", entry("a.py::same", 2e-3, peak_memory=2048), entry("a.py::grown", inputs="2"))
    _, output = report(before, after)
    assert "time before after a.py same 1 ms ±2.0% 2 ms ±2.0% (+100.0%) gone 1 ms ±2.0% grown" in output
    assert "(other inputs) peak memory after a.py same 2 KiB" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(report, tmp_path, encoding):
    file = tmp_path / "run.json"
    file.write_text(SCHEMA_1.read_text())
    plain = report(file)
    file.write_text(SCHEMA_1.read_text(), encoding=encoding, newline="\r\n")
    assert report(file) == plain


def document(*entries, **more):
    return json.dumps({"machine_info": {}, "benchmarks": entries, **more})


BAD = {
    "is empty": "",
    "is truncated": document(entry("a"))[:-40],
    "is not valid JSON": document(entry("a")) + "]",
    "is not JSON": "<testsuites/>",
    "is not JSON, so": "[" * 100_000,
    "is not a run saved by pytest-benchmark": '{"context": {}, "benchmarks": []}',
    "is a report, not a run": '{"schema": 1, "cases": []}',
    "has schema 2, and this version reads up to 1. Upgrade": document(entry("a", schema=2, interval="new")),
    "has schema 3": document(accelbench={"schema": 3}),
    "is damaged in a: Expected `float` >= 0.0 - at `$.stats.median`": document(entry("a", float("nan"))),
    "is damaged in entry 1: Object missing required field `fullname`": document({}),
    "is damaged in a: Invalid enum value 'fine' - at `$.gate.verdict`": document(entry("a", gate={"verdict": "fine"})),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_the_cause_and_nothing_is_written(report, tmp_path, cause):
    (tmp_path / "bad.json").write_text(BAD[cause])
    status, output = report(SCHEMA_1, tmp_path / "bad.json", "-o", tmp_path / "out.md")
    assert (status, (tmp_path / "out.md").exists()) == (2, False)
    assert f"bad.json {cause}" in output


def test_every_file_that_cannot_be_read_is_named(report, tmp_path):
    with (tmp_path / "huge.json").open("wb") as huge:
        huge.truncate(saved.SIZE_LIMIT + 1)
    status, output = report(tmp_path / "huge.json", tmp_path / "absent.json", tmp_path)
    assert status == 2
    for phrase in ("huge.json is over the limit of 256 MiB", "absent.json cannot be read", "is a directory"):
        assert phrase in output


def test_a_report_never_replaces_its_source(report, tmp_path):
    file = save(tmp_path / "run.json", entry("a"))
    assert report(file, "-o", file)[0] == 2
    assert report(file)[0] == 0


def test_an_id_cannot_drive_the_terminal(report, tmp_path):
    assert r"\x1b[31m\n\ud800" in report(save(tmp_path / "run.json", entry(HOSTILE)))[1].replace(" ", "")
