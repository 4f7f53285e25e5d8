import json

import pytest

from pytest_accelbench import cli
from pytest_accelbench.results import Verdict


def test_every_verdict_and_nothing_of_the_users_is_touched(project):
    def tests(size, raises):
        return f"""
        def test_inputs(benchmark): benchmark(lambda rows: lib.work("same"), [0] * {size})
        def test_base_fails(benchmark): benchmark(lib.work, "same"); assert not {raises}, "broken at the base"
        @pytest.mark.accel(threshold="50%")
        def test_lenient(benchmark): benchmark(lib.work, "slower")
        def test_pedantic(benchmark):
            def setup(): return scripted.spend(1) or (("slower",), {{}})
            more = {{"teardown": lambda name: scripted.spend(1)}} if "teardown" in benchmark.pedantic.__code__.co_varnames else {{}}
            assert benchmark.pedantic(lib.work, setup=setup, **more) == "slower"
        def test_ordinary():
            with open({str(project.path / ".git" / "runs")!r}, "a") as runs: runs.write("x")
        """

    project.costs(same=1, slower=1, faster=1, slightly=1, gone=1)
    project.tests(more=tests(2, True))
    project.write(".gitattributes", "test_ops.py export-ignore")
    project.commit()
    project.git("checkout", "-qb", "feature")
    project.git("checkout", "-q", "main")
    project.costs(same=9)  # Work on main since the branch left it must not count.
    project.commit()
    project.git("checkout", "-q", "feature")
    project.costs(same=1, slower=1.2, faster=0.5, slightly=1.02, added=1)
    project.git("add", "lib.py")
    project.tests(more=tests(3, False))

    def state():
        return [
            project.git(*each) for each in (("diff",), ("diff", "--cached"), ("stash", "list"), ("worktree", "list"))
        ]

    before = state()
    ran = project.gate("-o", "addopts=--benchmark-sort=name", fresh=True)
    assert ran.verdicts == {
        **{"test_op[same]": "unchanged", "test_op[slightly]": "unchanged", "test_lenient": "unchanged"},
        **{"test_op[slower]": "regressed", "test_pedantic": "regressed", "test_op[faster]": "improved"},
        **{"test_op[added]": "new", "test_op[gone]": "removed"},
        **{"test_inputs": "incomparable", "test_base_fails": "incomparable"},
    }, ran.output
    ran.fails("test_op[slower]", "regressed +20.0% (+9", "1 ms -> 1.2 ms", "over 4 process pairs")
    ran.fails("test_op[slower]", "by about 20%; the threshold is 5%", "changed code that it ran: top level (lib.py:2)")
    assert list(ran.verdicts.values()) == sorted(ran.verdicts.values(), key=lambda word: Verdict(word).rank)
    assert "the base side fails: AssertionError: broken at the base" in ran.prose
    assert "args[0][2] was absent and is 0; unchanged with the working tree's test on the base's code" in ran.prose
    assert "Name (time in" not in ran.output
    assert "test_op[same]" not in ran.output
    assert ran.report["headline"] == (
        "Failed: 2 regressed, 1 improved, 3 unchanged; 4 not compared (2 incomparable, 1 new, 1 removed)"
    )
    assert ran.figures("test_op[slower]")["gate"]["verdict"] == "regressed"
    assert (project.path / ".git" / "runs").read_text() == "x"
    assert state() == before
    again = project.gate("--lf")
    assert (again.status, list(again.tests)) == (1, ["test_op[slower]", "test_pedantic"])


def test_a_slowdown_is_accepted_by_flag_or_trailer_and_still_shown(simple):
    simple.git("checkout", "-qb", "feature")
    simple.costs(a=2)
    assert simple.gate("--accel-gate-accept=test_op[b]").status == 1
    assert simple.gate("--accel-gate-accept=test_op[b,c], *::test_op[a*]").passes(1).verdicts == {
        "test_op[a]": "regressed (accepted)"
    }
    simple.commit("Slow down\n\nAccel-Accept: test_op")
    assert simple.gate("-n2").passes(1).verdicts == {"test_op[a]": "regressed (accepted)"}


def test_the_time_limit_ends_only_the_cases_that_are_not_suspect(project):
    project.costs(slower=1, same=1)
    project.tests()
    project.commit()
    project.costs(slower=2, same=1)
    ran = project.gate("--accel-gate-time=1ms")
    assert ran.verdicts == {"test_op[slower]": "regressed", "test_op[same]": "inconclusive"}
    assert ran.outcomes()["test_op[same]"] == "passed"
    ran = project.gate("--accel-gate-time=1ms", "--accel-gate-strict", "-k", "same")
    ran.fails("test_op[same]", "--accel-gate-time ran out").fails("accel-gate", "nothing was compared")


def test_nothing_compared_is_a_failure_unless_all_is_new(simple):
    simple.write("test_new.py", "def test_new(benchmark):\n    import added\n    benchmark.pedantic(int)")
    simple.write("added.py", "")
    assert simple.gate("test_new.py::test_new").passes(1).verdicts == {"test_new": "new"}
    simple.costs(renamed=1)
    for args in (["test_ops.py"], ["-k", "nothing"]):
        ran = simple.gate(*args).fails("accel-gate", "nothing was compared. This is not a regression")
        assert " 1 failed" in ran.output


def test_a_case_without_a_match_gets_a_second_chance(project):
    def tests(name, shapes):
        return f"""
        import pytest, scripted, lib, {shapes}
        pytestmark = pytest.mark.benchmark(timer=scripted.clock)
        @pytest.mark.parametrize("name", ["same", "slower", "faster"])
        def {name}(benchmark, name): benchmark(lib.work, name)
        def test_resized(benchmark): benchmark(lambda size: lib.work("slower"), {shapes}.SIZE)
        """

    project.write("pytest.ini", "[pytest]\npythonpath = .")
    project.costs(same=1, slower=1, faster=1)
    project.write("benchmarks/sizes.py", "SIZE = 1")
    project.write("benchmarks/test_it.py", tests("test_old", "sizes"))
    project.commit()
    project.costs(same=1, slower=2, faster=0.5)
    project.write("benchmarks/sizes.py", "SIZE = 2")
    project.write("benchmarks/test_it.py", tests("test_renamed", "sizes"))
    ran = project.gate(
        "--accel-gate-fail-on=new,removed", "--accel-gate-accept=test_old[same],test_old[faster]", fresh=True
    )
    assert ran.verdicts == {
        **{"test_renamed[slower]": "regressed", "test_resized": "regressed", "test_renamed[faster]": "improved"},
        **{"test_renamed[same]": "new", "test_old[slower]": "removed"},
        **{"test_old[same]": "removed (accepted)", "test_old[faster]": "removed (accepted)"},
    }, ran.output
    ran.fails("test_renamed[slower]", "regressed +100.0%", "with the working tree's test on the base's code")
    ran.fails("test_renamed[same]", "accel-gate: new +0.0%").fails("test_old[slower]", "accel-gate: removed")
    assert "4 failed, 1 passed" in ran.output


def test_rare_stalls_and_a_flaky_base(project, tmp_path):
    library = """
        import itertools, scripted
        def unused(): return {0}
        def stalling(every):
            calls = itertools.count(1)
            def work():
                scripted.spend(0.002 if next(calls) % every else 0.002 * {0})
            return work
        def steady():
            return lambda: scripted.spend(0.002 * {0})
    """
    project.write(
        "test_it.py",
        f"""
        import os, pytest, scripted, lib
        pytestmark = pytest.mark.benchmark(timer=scripted.clock)
        @pytest.mark.parametrize("every", [5, 20])
        def test_stall(benchmark, every): benchmark(lib.stalling(every))
        def test_flaky(benchmark):
            if lib.unused() == 1:
                with open({str(tmp_path / "runs")!r}, "a") as runs: print(file=runs)
                assert os.path.getsize(runs.name) != 2
            benchmark(lib.steady())
    """,
    )
    project.write("lib.py", library.format(1))
    project.commit()
    project.write("lib.py", library.format(50))
    ran = project.gate()
    for every in (5, 20):
        ran.fails(f"test_stall[{every}]", "regressed mean time +", "and the median +0%", "work (lib.py:7)")
    ran.fails("test_flaky", "over 3 process pairs", "changed code that it ran: <lambda> (lib.py:10)\n")
    assert (tmp_path / "runs").read_text() == "\n" * 4


def test_a_saved_run_gives_the_same_report_with_the_cases_that_have_no_row(project):
    project.costs(same=1, slower=1, gone=1)
    project.tests()
    project.commit()
    project.costs(same=1, slower=1.2)
    project.gate("--accel-report=live.json", "--benchmark-save=run").fails("test_op[slower]")
    (saved,) = project.path.glob(".benchmarks/*/*_run.json")
    assert cli.main(["report", str(saved), "-o", "again.json"]) == 0
    live, again = (json.loads((project.path / name).read_text()) for name in ("live.json", "again.json"))
    assert (live["passed"], live["problems"]) == (again["passed"], again["problems"]) == (False, [])
    for report in (live, again):
        found = [(each["id"], each["verdict"], each["fails"]) for each in report["cases"]]
        assert found == [
            ("test_ops.py::test_op[slower]", "regressed", True),
            ("test_ops.py::test_op[same]", "unchanged", False),
            ("test_ops.py::test_op[gone]", "removed", False),
        ]
        assert 0.1 < report["cases"][0]["interval"][0] < 0.2 < report["cases"][0]["interval"][1] < 0.3
        assert report["cases"][0]["base_time"] == pytest.approx(0.001)


def test_a_test_named_on_the_command_line_selects_on_both_sides(project):
    project.costs(a=1, b=1)
    project.tests()
    project.commit()
    project.write("unused.py", "")
    ran = project.gate(f"{project.path}/test_ops.py::test_op[a]").passes(1)
    assert ran.verdicts == {"test_op[a]": "unchanged"}
    assert "none of the changed files was loaded by these benchmarks: unused.py" in ran.prose


TORCH = """
    import pytest, torch, scripted
    CHANGED = {changed}
    pytestmark = pytest.mark.benchmark(timer=scripted.clock)
    def test_memory(accelbench):
        accelbench(lambda x: scripted.spend(0.001) or (x.cos().cos() if CHANGED else x.cos()), torch.ones(2**18))
    def test_compare(accelbench):
        def costing(seconds): return lambda x: scripted.spend(seconds) or x.sin()
        accelbench.compare({{"a": costing(0.001), "b": costing(0.002 if CHANGED else 0.001)}}, torch.ones(2))
    def test_fresh_memory(accelbench):
        seen, layer = set(), torch.nn.Linear(2, 2)
        accelbench(lambda layer, x: scripted.spend(0.001) or seen.add((layer.weight.data_ptr(), x.data_ptr())), layer, torch.ones(2))
        assert min(len(set(each)) for each in zip(*seen)) > 2
"""


def test_our_own_cases_with_counts_and_several_rows(project):
    project.write("test_torch.py", TORCH.format(changed=False))
    project.commit()
    project.write("test_torch.py", TORCH.format(changed=True))
    ran = project.gate()
    ran.fails("test_memory", "regressed peak_memory +100.0%", "peak_memory 1 MiB -> 2 MiB", "ops 1 -> 2", "operators: ")
    ran.fails("test_compare", "b: regressed +100.0%")
    ran.fails("test_memory", "changed code that it ran: top level (test_torch.py:3)")
    assert list(ran.verdicts.values()) == ["regressed", "regressed", "unchanged", "unchanged"], ran.output
    assert len(ran.rows) == 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def test_a_new_collective_is_a_regression(project, device):
    source = """
        import pytest, torch
        from pytest_accelbench import shard
        @pytest.mark.spmd
        def test_a(accelbench, mesh):
            accelbench(lambda x: shard(x.sum(0), mesh, (None,)) if {} else x * 2, shard(torch.randn(8, 8), mesh, ("data", None)))
    """
    project.write("test_it.py", source.format(False))
    project.commit()
    project.write("test_it.py", source.format(True))
    project.gate(f"--accel={device}", fresh=device == "xla").fails("test_a", "collectives 0 -> 1")


def test_sides_that_do_not_fit_together_alternate(project):
    source = f"""
        import fcntl, pytest, scripted, lib
        @pytest.mark.benchmark(timer=scripted.clock)
        def test_big(benchmark):
            with open({str(project.path / ".git" / "memory")!r}, "w") as memory:
                try: fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError: raise MemoryError from None
                benchmark(lib.work, "a")
    """
    project.write("test_it.py", source)
    project.costs(a=1)
    project.commit()
    project.costs(a=2)
    ran = project.gate().fails("test_big", "regressed +100.0%")
    assert "its processes will alternate" in ran.output


def test_compiled_cases_are_compared_as_compiled(project):
    source = """
        import pytest, torch, scripted
        CHANGED = {}
        @torch._dynamo.register_backend
        def a_millisecond_a_node(graph, inputs):
            return lambda *args: scripted.spend(len(graph.graph.nodes) / 1000) or graph(*args)
        pytestmark = [pytest.mark.benchmark(timer=scripted.clock), pytest.mark.accel(compile="a_millisecond_a_node")]
        def test_same(accelbench): accelbench(torch.nn.Linear(2, 2), torch.ones(2))
        def test_slower(accelbench): accelbench(lambda x: x.sin().cos_() if CHANGED else x.sin(), torch.ones(2))
        def test_broken(accelbench):
            def fn(x):
                x = x.sin()
                if CHANGED: torch._dynamo.graph_break()
                return x.cos_()
            accelbench(fn, torch.ones(2))
    """
    project.write("test_it.py", source.format(False))
    project.commit()
    project.write("test_it.py", source.format(True))
    ran = project.gate(fresh=True)
    ran.fails("test_slower", "3 ms -> 4 ms").fails("test_broken", "graphs 1 -> 2, graph_breaks 0 -> 1")
    assert ran.figures("test_same")["gate"]["verdict"] == "unchanged"
