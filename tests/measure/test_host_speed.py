"""The host's own speed, which is read after each case."""

import pytest

from pytest_accelbench.measure.timing.host_speed import HostSpeed


@pytest.mark.parametrize("work", [2e-5, 0.02])
def test_the_readings_take_under_two_percent_of_a_run(work):
    now = 0.0

    def spend(seconds):
        nonlocal now
        now += seconds

    speed, readings = HostSpeed(lambda: lambda: spend(work), lambda: now), []
    for _ in range(2000):
        spend(0.02)
        readings.append(speed.read())
    assert 0.005 * now < speed.spent < 0.02 * now
    assert {round(each / work, 6) for each in readings if each} == {1}


def summary_with(readings, run, sample, monkeypatch):
    readings = iter(readings)
    monkeypatch.setattr(HostSpeed, "read", lambda _: next(readings))
    return run(sample("three_cases"), "--benchmark-timer=scripted.clock").passes(3).prose


def test_a_host_whose_speed_moves_is_named_with_the_way_out(run, sample, monkeypatch):
    summary = summary_with([1.0, 1.45, None], run, sample, monkeypatch)
    assert "own speed moved by 45% during this run" in summary
    assert "accelbench.compare() or --accel-speedup" in summary


def test_a_steady_host_is_not_mentioned(run, sample, monkeypatch):
    assert "own speed" not in summary_with([1.0, 1.02, 1.01], run, sample, monkeypatch)
