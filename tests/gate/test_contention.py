"""Time in which a process waited for a core is noticed, and kept out of the gate's figures."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_accelbench._util import contention
from pytest_accelbench.gate.case import Processes
from pytest_accelbench.gate.evidence.times import TimeEvidence
from pytest_accelbench.gate.protocol import Calibrated, Reallocated, SliceTimed, TimeSlice
from pytest_accelbench.gate.sampler import Effort, take_slices

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@linux_only
def test_an_ungated_run_flags_a_case_that_shared_its_core(run, sample):
    core = min(os.sched_getaffinity(0))
    spin = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            ran = run(sample("shares_a_core")).passes(2)
        finally:
            neighbour.kill()
    assert "contended" in ran.output


@linux_only
def test_time_that_the_host_took_from_our_cores_is_waiting(monkeypatch, tmp_path):
    def steal(ours, other):
        (tmp_path / "stat").write_text(
            f"cpu 0 0 0 0 0 0 0 {ours + other}\ncpu0 0 0 0 0 0 0 0 {other}\ncpu1 0 0 0 0 0 0 0 {ours}\nintr 1\n"
        )

    assert len(Path(contention._CORES).read_text().split("\n")[1].split()) > 8
    monkeypatch.setattr(contention, "_CORES", tmp_path / "stat")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {1})
    steal(200, 700)
    assert {who: waited for who, waited in contention._waits().items() if "cpu" in who} == {"cpu1": 2.0}


@linux_only
@pytest.mark.parametrize(("used", "share"), [(2.0, 0.0), (1.5, 0.25), (0.1, 0.9)])
def test_threads_that_wait_for_each_other_are_not_contended(monkeypatch, used, share):
    clocks = SimpleNamespace(perf_counter=iter([0.0, 1.0]).__next__, process_time=iter([0.0, used]).__next__)
    monkeypatch.setattr(contention, "time", clocks)
    monkeypatch.setattr(contention, "_waits", iter([{"thread": 0.0}, {"thread": 0.9}]).__next__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    assert contention.Contention(time.perf_counter).share() == share


class Side:
    """Its calls take a millisecond, and ten times as long in the slices in which it waits."""

    now = 0.0

    def __init__(self, waits):
        self._waits = itertools.cycle(waits)

    def ask(self, request, answer):
        if not isinstance(request, TimeSlice):
            return Reallocated()
        waited = next(self._waits)
        seconds = 1e-3 / (1 - waited)
        Side.now += 2e-3
        return SliceTimed(seconds, seconds, waited)


def visit(head_waits, *, unbroken_run=False):
    effort = Effort(0.039, unbroken_run, Calibrated(1, 1e-3))
    return take_slices([Side([0.0]), Side(head_waits)], "", effort, lambda: Side.now)


def test_slices_in_which_a_side_waited_are_taken_again():
    for base, head in (visit([0.0]), visit([0.9, 0.9, 0.0])):
        assert head.slices == base.slices == [1e-3] * 10
        assert not head.is_contended


def test_waiting_is_kept_out_of_the_mean():
    assert visit([0.9, 0.9, 0.0], unbroken_run=True)[1].mean == pytest.approx(1e-3)


def judged(waits):
    times = TimeEvidence(0.05)
    for server, waited in enumerate(waits):
        times.add(*visit([waited]), Processes.FRESH, server, 1)
    return times.assessment


def test_contended_pairs_count_only_if_there_are_hardly_any_others():
    assert judged([0.9, 0, 0.9, 0, 0.9, 0]).verdict.value == "unchanged"
    assert judged([0.9] * 4).verdict.value == "regressed"
    assert "a side waited for a core in 1 of all 2 pairs" in judged([0.9, 0]).reason
