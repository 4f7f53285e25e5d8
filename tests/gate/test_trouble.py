"""Whatever goes wrong, the message cannot be taken for a regression, and nothing is left behind."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest


def test_an_unknown_ref(simple):
    simple.gate(ref="mian").refuses("this is not a regression", "'mian' is neither a git ref nor a directory")


def test_a_ref_that_looks_like_a_flag(simple):
    simple.gate(ref="--help").refuses("neither a git ref")


def test_benchmarks_that_are_off(simple):
    simple.gate("--benchmark-disable").refuses("Benchmarks are off")


def test_a_shallow_clone_is_told_what_to_fetch(simple, tmp_path):
    simple.git("checkout", "-qb", "feature")
    simple.commit()
    clone = tmp_path / "clone"
    simple.git("clone", "-q", "--depth=1", "--branch=feature", simple.path.as_uri(), clone)
    command = "git fetch --unshallow origin +main:refs/remotes/origin/main"
    simple.gate(ref="origin/main", cwd=clone).refuses("shallow", command)
    simple.git("fetch", "--depth=1", "origin", "+main:refs/remotes/origin/main", cwd=clone)
    simple.gate(ref="origin/main", cwd=clone).refuses("too shallow to hold the merge base", command)
    simple.git(*command.split()[1:], cwd=clone)
    simple.gate(ref="origin/main", cwd=clone).passes(1)


def test_windows_is_refused(simple, monkeypatch):
    monkeypatch.setattr("pytest_accelbench.plugin.os", SimpleNamespace(name="nt", environ=os.environ))
    simple.gate().refuses("needs Linux or macOS")


def test_no_git_program(simple, monkeypatch):
    monkeypatch.setenv("PATH", "")
    simple.gate().refuses("git cannot be run")


@pytest.fixture
def crashes(project, once, tmp_path, monkeypatch):
    hanging, skipped = tmp_path / "hanging", []

    def clock():
        """Skip an hour whenever a side says that it hangs, so that the timeout can be long."""
        if hanging.exists():
            hanging.unlink()
            skipped.append(3600)
        return time.monotonic() + sum(skipped)

    def gate():
        monkeypatch.setattr("pytest_accelbench.workers.group.time", SimpleNamespace(monotonic=clock))
        project.costs(a=1)
        project.sample("crashes", HANGING=str(hanging))
        project.commit()
        project.sample("crashes", HANGING=str(hanging), SIDE="head")
        return project.gate("--accel-timeout=500s")

    return once("crashes", gate)


def test_a_head_that_crashes_fails_its_test_and_is_no_slowdown(crashes):
    crashes.fails("test_head_crashes", "not a slowdown", "head side died from SIGSEGV")
    assert crashes.verdicts["test_head_crashes"] == "incomparable"


def test_a_base_that_crashes_is_incomparable(crashes):
    assert crashes.passed("test_base_crashes").verdicts["test_base_crashes"] == "incomparable"


def test_a_base_that_hangs_is_incomparable(crashes):
    assert crashes.passed("test_base_hangs").verdicts["test_base_hangs"] == "incomparable"
    assert "base side gave no sign of life after 500 s" in crashes.prose


def test_the_tests_before_and_after_a_crash_are_compared(crashes):
    for test in ("test_first", "test_last"):
        assert crashes.passed(test).verdicts[test] == "unchanged"


def test_a_base_that_cannot_start(simple):
    simple.write("conftest.py", "raise RuntimeError('broken conftest')")
    simple.commit()
    simple.write("conftest.py", "")
    simple.gate().refuses("The base side never got to its tests", "broken conftest")


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_no_process_running_or_stopped(project, tmp_path, number):
    project.sample("leaves_a_helper", FOLDER=str(tmp_path))
    project.commit()
    start = "import signal, pytest; signal.signal(signal.SIGINT, signal.default_int_handler); exit(pytest.main())"
    command = [sys.executable, "-c", start, "--accel-gate=main"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        until((tmp_path / "timing").exists)
        process.send_signal(number)
        output = process.communicate()[0]
    pids = [path.stem for path in tmp_path.glob("*.pid")]
    assert len(pids) == 4
    until(lambda: all(map(is_gone, pids)))
    if number != signal.SIGKILL:
        assert process.returncode == 2
        assert "there is no verdict" in output
    else:
        assert list(Path(tempfile.gettempdir()).glob("accelbench-*"))
        project.gate("-k", "nothing")  # The fixture checks that nothing is left after this.


@pytest.mark.parametrize("pair", [pytest.param(1, marks=pytest.mark.versions), 2], ids=["fresh", "fork"])
def test_ctrl_c_tears_down_the_fixtures_of_both_sides(project, tmp_path, monkeypatch, pair):
    project.sample("interrupted")
    project.commit()
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    monkeypatch.setenv("STARTS", str(2 * pair))
    start = "import signal, pytest; signal.signal(signal.SIGINT, signal.default_int_handler); exit(pytest.main())"
    with subprocess.Popen([sys.executable, "-c", start, "--accel-gate=main"], stdout=subprocess.DEVNULL) as process:
        until((tmp_path / "log.timing").exists)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 2
    assert sorted((tmp_path / "log").read_text()) == ["+"] * 2 * pair + ["-"] * 2 * pair


def test_a_refusal_replaces_the_report_of_the_run_before(simple):
    simple.write("gate.md", "Passed")
    ran = simple.gate("--accel-report=gate.md", "--accel-gate-setup=false")
    assert (ran.status, ran.report["passed"]) == (4, False)
    assert "exited with status 1" in ran.report["problems"][0]
    assert "Passed" not in (simple.path / "gate.md").read_text()


def test_a_tree_gated_against_itself_says_so(simple):
    ran = simple.gate().passes(1)
    assert ran.report["headline"] == "Passed: 1 unchanged; the two trees are identical, so no change was tested"
    assert "the two trees are identical" in ran.prose
