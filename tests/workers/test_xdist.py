import itertools
import os
import subprocess
import sys
import threading
from importlib import metadata

import pytest
from packaging.version import Version

from pytest_accelbench.workers.leases import Lease

# Under xdist it warns as it starts, and its workers time plain benchmarks all the same.
OLD_BENCHMARK = Version(metadata.version("pytest-benchmark")) < Version("5.3")


@pytest.fixture
def two_devices(pytester, sample):
    pytester.makeconftest(sample("two_devices").read_text())


@pytest.mark.parametrize("dist", ["load", "loadgroup", "loadfile", "loadscope", "worksteal", "each"])
def test_every_mode_gives_the_serial_runs_ids_and_verdicts(run, dist, run_once, sample):
    flags = "--benchmark-only", "-m", "not spmd"
    serial, spread = run_once(sample("spread"), *flags), run(sample("spread"), *flags, "-n2", f"--dist={dist}")
    assert {name.partition("@")[0]: outcome for name, outcome in spread.outcomes().items()} == serial.outcomes()
    assert {row["fullname"] for row in spread.rows.values()} == {row["fullname"] for row in serial.rows.values()}
    assert spread.fails("test_budget", "over the limit").figures("test_budget")["median"] == pytest.approx(0.001)
    assert "automatically disabled" not in spread.output or OLD_BENCHMARK


@pytest.mark.versions
def test_compare_fail_and_spmd_work_under_xdist(run, monkeypatch, sample):
    run(sample("spread"), "-k", "test_a", "--benchmark-save=before").passes(2)
    monkeypatch.setenv("COST", "0.002")
    compare = "--benchmark-compare", "--benchmark-compare-fail=median:5%"
    ran = run(None, "-n2", "--dist=loadgroup", "-k", "not budget", *compare, fresh=True)
    assert (ran.status, len(ran.rows), set(ran.outcomes().values())) == (1, 3, {"passed"}), ran.output
    assert "Performance has regressed" in ran.output


def test_plain_benchmarks_are_never_passed_untimed(run):
    plain = "def test_plain(benchmark): benchmark(int)\n"
    run(plain, "-n1", "--benchmark-only", prelude="").refuses("Can't have both --benchmark-only")
    ran = run(None, "-n1").passes(1)
    assert not ran.rows or OLD_BENCHMARK
    mixed = run(plain + "def test_ours(accelbench): accelbench(int)", "-n1", "--benchmark-only")
    assert list(mixed.fails("test_plain", "does not time this test under xdist").rows) == [
        "test_ours[cpu-fwd-fp32-eager]"
    ]


@pytest.mark.usefixtures("two_devices")
def test_timed_spans_run_alone_on_their_device(run, pytester, sample):
    ran = run(
        sample("timed_spans"),
        "--accel=pair",
        "-n4",
    )
    assert len(ran.passes(16).rows) == 16
    spans = [line.split() for line in (pytester.path / "spans").read_text().splitlines()]
    workers = {(device, pid) for device, pid, *_ in spans}
    assert sorted(device for device, _ in workers) == ["0", "0", "1", "1"]
    for timed, other in itertools.product([span for span in spans if span[2] == "timed"], spans):
        if timed[0] == other[0] and timed[1] != other[1]:
            assert float(other[4]) < float(timed[3]) or float(timed[4]) < float(other[3])


@pytest.mark.usefixtures("two_devices")
def test_auto_is_a_worker_a_device_and_a_replacement_takes_the_freed_one(run, pytester, sample):
    ran = run(
        sample("crashing_worker"),
        "--accel=pair",
        "-nauto",
    )
    assert "2 workers" in ran.output
    leases = {path.stem: path.read_text() for path in pytester.path.glob("*.lease")}
    assert leases["gw2"] == leases["gw0"] != leases["gw1"]


@pytest.mark.usefixtures("two_devices")
def test_workers_that_keep_their_chips_refuse_a_mixed_selection(run, monkeypatch):
    monkeypatch.setenv("EXCLUSIVE", "1")
    source = "def test_a(device): pass\n@pytest.mark.spmd\ndef test_b(device): pass"
    run(source, "--accel=pair", "-n1").refuses("-n auto -m 'not spmd'", "--accel=pair -m spmd")


def test_a_remote_worker_names_its_own_hardware(run, pytester, sample):
    pytester.makeconftest("""
        import os, pytest_accelbench.backends.cpu as cpu
        if "REMOTE" in os.environ:
            cpu.processor_name = lambda: "the remote processor"
    """)
    environment = {**os.environ, "REMOTE": "1"}
    with subprocess.Popen(
        [sys.executable, sample("socket_server")], stdout=subprocess.PIPE, env=environment
    ) as process:
        try:
            gateway = f"socket=127.0.0.1:{int(process.stdout.readline())}//chdir={pytester.path}"
            ran = run("def test_a(accelbench): accelbench(int)", "-d", f"--tx={gateway}", "--benchmark-only")
        finally:
            process.kill()
    assert ran.passes(1).figures("test_a")["device_name"] == "the remote processor"


@pytest.mark.parametrize(("held", "wanted", "phrase"), [("alone", "shared", "timing"), ("shared", "alone", "using")])
@pytest.mark.versions
def test_another_run_waits_and_says_what_for(held, wanted, phrase):
    events, announced = [], threading.Event()
    ours, theirs = Lease(events.append, after=0), Lease(lambda line: (events.append(line), announced.set()), after=0)

    def wait():
        theirs._switch((wanted == "alone", ["cuda-3"]))
        events.append("acquired")
        theirs.close()

    with getattr(ours, held)(["cuda-3"]):
        waiter = threading.Thread(target=wait)
        waiter.start()
        assert announced.wait(60)
        events.append("releasing")
    waiter.join()
    ours.close()
    assert events[1:] == ["releasing", "acquired"]
    assert f"waiting for cuda-3: another pytest process on this host is {phrase}" in events[0]


def test_a_pytest_started_by_a_test_works_under_its_lease(run, sample):
    run(sample("inner_pytest")).passes(2)


def test_workers_get_the_compiled_cases_together(run, sample):
    names = run(sample("eager_and_compiled"), "-n1").passes(4).tests
    assert ["aot_eager" in name for name in names] == [True, True, False, False]
