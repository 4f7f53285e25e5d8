from pytest_accelbench.collection.budgets import breaches
from pytest_accelbench.results import Measurement


def test_a_breach_fails_the_test_and_keeps_its_row(run):
    ran = run(
        """
        def work(x):
            spend(0.002)
            return x @ x
        def go(accelbench, fn=work): accelbench(fn, torch.ones(64, 64))
        @pytest.mark.accel_budget(time="2.1ms", peak_memory="16KiB", flops=2 * 64**3, graph_breaks=0, compile_time=0)
        def test_within(accelbench): go(accelbench)
        @pytest.mark.accel_budget(time="1ms", peak_memory="8KiB", ops=0)
        def test_over(accelbench): go(accelbench)
        @pytest.mark.accel_budget(flops=10**9)
        def test_unknown(accelbench): go(accelbench, lambda x: spend(0.001) or x + 1)
        @pytest.mark.accel_budget(time=1)
        def test_unmeasured(): pass
        """,
        "--benchmark-timer=scripted.clock",
    )
    ran.fails(
        "test_over",
        "accel_budget: peak_memory is 16 KiB, over the limit of 8 KiB (cpu, fwd, fp32, eager)",
        "time is 2 ms to 2 ms, over the limit of 1 ms",
        "ops is 1, over the limit of 0",
    )
    ran.fails("test_unknown", "flops is not known").fails("test_unmeasured", "measured nothing")
    assert [ran.figures(name)["budget"] for name in ("test_within", "test_over")] == ["met", "exceeded"]


def test_a_budget_does_not_pass_with_timing_off(run):
    source = "@pytest.mark.accel_budget(time=1)\ndef test_a(accelbench): accelbench(int)"
    assert list(run(source, "--benchmark-disable").outcomes().values()) == ["skipped"]


def test_a_time_is_over_only_if_its_whole_interval_is():
    figures = Measurement(median=1.2, interval=(0.9, 1.3))
    assert not list(breaches({"time": 1.0}, figures))
    assert list(breaches({"time": 0.8}, figures))
