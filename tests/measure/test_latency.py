"""Throughput, tails, and the machine's own pace."""

import random

import pytest

from pytest_accelbench._util.stats import percentile_interval
from pytest_accelbench.measure.timing.host_speed import HostSpeed
from pytest_accelbench.results import Measurement


def test_a_stall_on_one_call_in_fifty_shows_in_the_tail_and_breaks_its_budget(run):
    ran = run(
        """
        import itertools
        calls = itertools.count()
        def stalls(): spend(1.01e-3 if next(calls) % 50 == 0 else 1e-5)
        @pytest.mark.accel(latency=True)
        def test_tail(accelbench):
            measured = accelbench(stalls)
            assert len(measured.samples) >= 1000
            found = measured.median, measured.mean, measured.percentile(90), measured.percentile(99), measured.p99
            assert found == pytest.approx((1e-5, 3e-5, 1e-5, 1.01e-3, 1.01e-3), rel=0.05)
        @pytest.mark.accel(latency=True)
        @pytest.mark.accel_budget(time="20us", p99="500us")
        def test_over(accelbench): accelbench(stalls)
        @pytest.mark.accel(latency=True)
        @pytest.mark.accel_budget(p99="2ms")
        def test_within(accelbench): accelbench(stalls)
        @pytest.mark.accel_budget(p99="2ms")
        def test_batched(accelbench): assert accelbench(stalls).percentile(50) is None
        """,
        "--benchmark-timer=scripted.clock",
    )
    assert list(ran.outcomes().values()) == ["passed", "failure", "passed", "failure"], ran.output
    ran.fails("test_over", "p99 is 1.01 ms to 1.01 ms, over the limit of 500 us")
    ran.fails("test_batched", "p99 is not known", "accel(latency=True)")
    assert ran.rows["test_tail[cpu-fwd-fp32-eager]"]["stats"]["iterations"] == 1


def test_a_percentile_needs_five_calls_beyond_it_and_is_in_percent():
    samples = tuple(float(n) for n in range(500, 0, -1))
    assert [Measurement(samples=samples).percentile(q) for q in (50, 99, 99.9)] == [250, 495, None]
    assert Measurement(samples=samples[1:]).percentile(99) is None
    with pytest.raises(ValueError, match="such as 99"):
        Measurement(samples=samples).percentile(0.99)


def test_the_tails_interval_covers_the_truth():
    noise = random.Random(0)
    intervals = [percentile_interval([noise.random() for _ in range(1000)], 99) for _ in range(200)]
    assert sum(low <= 0.99 <= high for low, high in intervals) >= 0.93 * 200
    assert min(low for low, _ in intervals) > 0.96


def test_items_give_a_throughput(run):
    ran = run(
        """
        def test_tokens(accelbench):
            assert accelbench.using(items=4096, unit="tokens")(spend, 2e-3).throughput == pytest.approx(2_048_000)
        def test_mask(accelbench): assert accelbench.using(items=torch.ones(2, 3).sum())(spend, 2e-3).items == 6
        def test_none(accelbench): assert accelbench(spend, 2e-3).throughput is None
        @pytest.mark.parametrize("items", [0, -1, float("nan"), "many", True])
        def test_bad(accelbench, items):
            with pytest.raises(AssertionError, match="above zero"): accelbench.using(items=items)
        def test_unit_alone(accelbench):
            with pytest.raises(AssertionError, match="needs items="): accelbench.using(unit="tokens")(int)
        """,
        "--benchmark-timer=scripted.clock",
    ).passes(9)
    assert "2.05M tokens/s" in ran.output


@pytest.mark.parametrize("work", [2e-5, 0.02])
def test_watching_the_pace_takes_under_two_percent_of_a_run(work):
    now = 0.0

    def spend(seconds):
        nonlocal now
        now += seconds

    pace, readings = HostSpeed(lambda: lambda: spend(work), lambda: now), []
    for _ in range(2000):
        spend(0.02)
        readings.append(pace.read())
    assert 0.005 * now < pace.spent < 0.02 * now
    assert {round(each / work, 6) for each in readings if each} == {1}


def test_a_machine_whose_speed_moves_is_named_with_the_way_out(run, monkeypatch):
    source = "@pytest.mark.parametrize('n', range(3))\ndef test_it(accelbench, n): accelbench(spend, 1e-3)"
    readings = iter([1.0, 1.45, None, 1.0, 1.02, 1.01])
    monkeypatch.setattr(HostSpeed, "read", lambda _: next(readings))
    moved, steady = (run(source, "--benchmark-timer=scripted.clock").passes(3).prose for _ in range(2))
    assert "own speed moved by 45% during this run" in moved
    assert "accelbench.compare() or --accel-speedup" in moved
    assert "own speed" not in steady
