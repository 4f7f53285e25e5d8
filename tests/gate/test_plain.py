"""A plain pytest-benchmark suite, and the plugins that it runs with, work under the gate as they do without it."""

import pytest


def test_the_fixtures_whole_surface(project):
    project.costs(a=1)
    project.tests(
        more="""
        import random
        def test_stats(benchmark):
            benchmark.group = "mine"
            benchmark(lib.work, "a")
            assert benchmark.stats.stats.mean == pytest.approx(0.001)
            benchmark.extra_info["rate"] = round(1 / benchmark.stats["median"])
        def test_decorator(benchmark):
            @benchmark
            def result(): return lib.work("a")
            assert result == "a"
        def test_bad_arguments(benchmark):
            with pytest.raises(ValueError, match="positive int for `rounds`"): benchmark.pedantic(int, rounds=0)
        def test_counts_its_calls(benchmark):
            left = ["a"] * 3
            benchmark.pedantic(lambda: lib.work(left.pop()), rounds=3)
            assert not left and benchmark.stats.stats.rounds == 3
        def test_random(benchmark):
            benchmark(lambda *_: lib.work("a"), [random.random() for _ in range(100)], random.SystemRandom().random())
    """
    )
    project.commit()
    ran = project.gate(fresh=True).passes(6)
    assert list(ran.verdicts.values()) == ["unchanged"] * 5, ran.output
    assert (ran.rows["test_stats"]["group"], ran.rows["test_stats"]["extra_info"]["rate"]) == ("mine", 1000)


def test_a_single_cold_call_is_timed_cold_and_a_path_may_be_an_id(project):
    project.costs(a=10)
    source = """
        import functools, pytest, scripted, lib
        pytestmark = pytest.mark.benchmark(timer=scripted.clock)
        def test_cold(benchmark):
            load = functools.cache(lib.work)
            benchmark.pedantic(lambda: scripted.spend(0.001) or load("a"))
        @pytest.mark.parametrize("file", [__file__])
        def test_path(benchmark, file): benchmark(lib.work, "a")
    """
    project.write("test_it.py", source)
    project.commit()
    project.costs(a=21)
    project.gate().fails("test_cold", "11 ms -> 22 ms").fails("test_path", "10 ms -> 21 ms")


def test_a_fixture_requested_at_run_time_is_gated(project):
    project.costs(a=1)
    project.write(
        "test_it.py",
        """
        import pytest, scripted, lib
        @pytest.mark.benchmark(timer=scripted.clock, max_time=0.005)
        def test_late(request): request.getfixturevalue("benchmark").pedantic(lib.work, ("a",))
    """,
    )
    project.commit()
    project.costs(a=2)
    ran = project.gate()
    assert (ran.status, ran.verdicts) == (1, {"test_late": "regressed"}), ran.output
    assert "= 1 failed, 1 passed" in ran.output


def test_pytest_timeout_is_stopped_for_the_gates_calls_and_coverage_is_kept(project):
    project.write("lib.py", "import scripted\ndef old():\n    scripted.spend(1)\n")
    source = """
        import pytest, scripted, signal, lib
        pytestmark = pytest.mark.benchmark(timer=scripted.clock)
        def is_ticking(): return signal.getitimer(signal.ITIMER_REAL)[0] > 0
        def test_old(benchmark):
            ticking = []
            benchmark(lambda: ticking.append(is_ticking()) or lib.old())
            assert ticking[0] and not any(ticking[1:]) and is_ticking()
    """
    project.write("test_it.py", source)
    project.commit()
    project.write("lib.py", "import scripted\ndef old():\n    scripted.spend(1)\ndef new():\n    scripted.spend(1)\n")
    project.write(
        "test_new.py",
        "import lib, scripted, pytest\n@pytest.mark.benchmark(timer=scripted.clock)\ndef test_new(benchmark): benchmark(lib.new)",
    )
    ran = project.gate("--timeout=600", "--cov=lib", "--cov-fail-under=100", fresh=True).passes(2)
    assert "Total coverage: 100.00%" in ran.output
    assert [each.name for each in project.path.glob(".coverage*")] == [".coverage"]


@pytest.mark.parametrize("flags", [["--accel-gate=HEAD"], []])
def test_without_pytest_benchmark_it_is_a_usage_error(pytester, flags):
    pytester.makepyfile("def test_a(accelbench): pass")
    result = pytester.runpytest_inprocess("-p", "no:benchmark", *flags)
    assert (result.ret, "Leave out -p no:benchmark" in result.stderr.str()) == (4, True)
