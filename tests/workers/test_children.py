import signal
import subprocess
import sys
import time

import pytest


@pytest.fixture
def isolated(run_once, sample):
    return run_once(sample("every_outcome"), "--accel-isolate", "-rs")


@pytest.mark.versions
def test_a_crash_costs_one_test(isolated):
    isolated.fails("test_crash", "died from SIGSEGV", "in test_crash")
    assert list(isolated.outcomes().values()) == [
        "passed",
        "failure",
        "failure",
        "skipped",
        "skipped",
        "passed",
        "passed",
    ]


@pytest.mark.versions
def test_reports_arrive_as_if_local(isolated):
    isolated.fails("test_fails", "assert (1 + 1) == 3")
    for phrase in ("said before failing", "UserWarning: take care", "for a reason", "1 xfailed"):
        assert phrase in isolated.output
    assert list(isolated.rows) == ["test_timed"]


@pytest.mark.versions
def test_the_last_failures_can_be_run_again(run, sample):
    run(sample("every_outcome"), "--accel-isolate")
    assert list(run(None, "--accel-isolate", "--lf").tests) == ["test_crash", "test_fails"]


@pytest.mark.versions
def test_a_child_stops_at_the_first_failure_and_prints_uncaptured(run, sample):
    stopped = run(sample("every_outcome"), "--accel-isolate", "-xs")
    assert list(stopped.tests) == ["test_before", "test_crash"]
    assert "pid " in stopped.output


def test_ctrl_c_tears_down_a_session_fixture_in_the_child(pytester, sample):
    pytester.makepyfile(sample("waits_for_ctrl_c").read_text())
    # A job in the background inherits an ignored SIGINT.
    start = "import signal, pytest; signal.signal(signal.SIGINT, signal.default_int_handler); exit(pytest.main())"
    with subprocess.Popen([sys.executable, "-c", start, "--accel-isolate"], stdout=subprocess.DEVNULL) as process:
        while not (pytester.path / "waiting").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 2
    assert int((pytester.path / "torn down").read_text()) != process.pid


def test_ids_that_vary_between_processes_are_an_error(run):
    source = "@pytest.mark.parametrize('n', [os.getpid()])\ndef test_a(n): pass"
    run(source, "--accel-isolate", prelude="import os, pytest\n").fails("test_a", "Ids must not vary")


def test_a_poisoned_device_gets_a_new_process(run, fakedev, sample):
    ran = run(
        sample("poisoned_device"),
        *fakedev,
        "--accel-isolate",
        fresh=True,
    )
    assert ran.fails("test_poisons", "illegal memory access").figures("test_after")["device"] == "fakedev"


@pytest.mark.xla
def test_spmd_cases_share_a_child_that_runs_first(run, pytester, sample):
    ran = run(sample("xla_mixed"), "--accel=xla", fresh=True)
    ran.fails("test_sharded[xla-fwd-bf16-eager-crash]", "died from SIGSEGV")
    assert (list(ran.outcomes().values()).count("passed"), len(ran.rows)) == (5, 3), ran.output
    kinds, pids, spmd = zip(*map(str.split, (pytester.path / "log").read_text().splitlines()), strict=True)
    assert kinds == ("first", "second", "crash", "last", "plain", "plain")
    assert spmd == ("True",) * 4 + ("False",) * 2
    assert pids[0] == pids[1] == pids[2] != pids[3] != pids[4]


@pytest.mark.xla
@pytest.mark.parametrize("early", ["", "early"])
def test_spmd_alone_needs_no_child_unless_an_import_took_the_device(run, sample, monkeypatch, early):
    monkeypatch.setenv("EARLY", early)
    run(sample("xla_spmd_alone"), "--accel=xla", fresh=True).passes(1)
