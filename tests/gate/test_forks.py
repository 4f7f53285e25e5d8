"""Pairs are forks of templates where that is safe, and fresh processes where it is not."""

import json
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

NOTING = """
    import json, os, pytest, scripted, lib
    pytestmark = pytest.mark.benchmark(timer=scripted.clock)
    COLLECTED_IN = os.getpid()
    def note(name):
        with open({log!r}, "a") as log:
            side = "head" if __file__.startswith({head!r}) else "base"
            print(json.dumps([name, side, COLLECTED_IN, os.getpid(), hash("text")]), file=log)
"""


@pytest.fixture
def noted(project, tmp_path):
    """Commit a test file that has `note(name)`. Return a function that gives the head's notes of a name."""

    def commit(source, **costs):
        project.write("test_it.py", NOTING.format(log=str(tmp_path / "log"), head=str(project.path)) + source)
        project.costs(**{"a": 1, **costs})
        project.commit()

        def notes(name, side="head"):
            found = map(json.loads, (tmp_path / "log").read_text().splitlines())
            return [
                dict(zip(("template", "pid", "hash"), each[2:], strict=True))
                for each in found
                if each[:2] == [name, side]
            ]

        return notes

    return commit


def test_pairs_are_forks_and_a_red_rests_on_two_templates(project, noted, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    notes = noted(
        """
    @pytest.mark.parametrize("name", lib.COSTS)
    def test_op(benchmark, name):
        note(name)
        benchmark(lib.work, name)
    """,
        slower=1,
    )
    project.costs(a=1, slower=2)
    ran = project.gate()
    assert ran.verdicts == {"test_op[slower]": "regressed", "test_op[a]": "unchanged"}
    assert "0 of 2 cases settled, 0 suspects, 1 test yet to run" in ran.output
    assert "2 of 2 cases settled in" in ran.output
    assert all(each["pid"] != each["template"] for each in notes("a") + notes("a", "base"))
    assert len({each["pid"] for each in notes("a")}) == 3
    assert len({each["template"] for each in notes("slower")}) == len({each["hash"] for each in notes("slower")}) > 1


@pytest.mark.parametrize(
    ("at_import", "in_test", "reason"),
    [
        ("pool = ThreadPoolExecutor(1); pool.submit(int).result()", "pool.submit(int).result()", "a thread is running"),
        ("data = open(__file__)", "assert data.read()", "test_it.py is open"),
        ("import mmap; memory = mmap.mmap(-1, 1)", "assert not memory[0]; memory[0] = 1", "memory is shared"),
        ("import subprocess; child = subprocess.Popen('true')", "child.wait()", "a child process is running"),
        (
            "import tempfile; folder = tempfile.TemporaryDirectory()",
            "os.mkdir(folder.name + '/x')",
            "test_it.py makes a temporary folder",
        ),
        ("import atexit; atexit.register(int)", "pass", "test_it.py registers an exit handler"),
    ],
    ids=["thread", "file", "memory", "child", "folder", "exit"],
)
def test_what_a_fork_would_lack_or_share_means_fresh_processes(project, noted, at_import, in_test, reason):
    notes = noted(f"""
    from concurrent.futures import ThreadPoolExecutor
    IS_BASE = not __file__.startswith({str(project.path)!r})
    if IS_BASE: {at_import}
    def test_a(benchmark):
        note("a")
        if IS_BASE: {in_test}
        benchmark(lib.work, "a")
    """)
    ran = project.gate("--accel-gate-time=1ms", "--accel-timeout=60s")
    assert ran.verdicts == {"test_a": "inconclusive"}
    assert reason in ran.prose.partition("The base cannot fork: ")[2]
    assert all(each["pid"] == each["template"] for each in notes("a") + notes("a", "base"))


def test_a_test_that_a_fork_would_break_or_confuse_is_still_compared(project, noted):
    noted("""
    import functools, tempfile
    DRAWN = os.urandom(8).hex()
    lazy = functools.cache(lambda: tempfile.TemporaryDirectory(prefix="accelbench-"))
    def test_minds_its_pid(benchmark):
        assert os.getpid() == COLLECTED_IN
        benchmark(lib.work, "a")
    def test_leaves_a_folder_to_the_exit(benchmark):
        lazy()
        benchmark(lib.work, "a")
    def test_runs_once_for_each_import(benchmark):
        mark = os.path.join(os.environ["TMPDIR"], DRAWN)
        if os.path.exists(mark): pytest.skip()
        open(mark, "w").close()
        benchmark(lib.work, "a")
    def test_drawn_at_import(benchmark): benchmark(lambda _: lib.work("a"), DRAWN)
    """)
    ran = project.gate().passes(4)
    assert list(ran.verdicts.values()) == ["unchanged"] * 4, ran.output
    assert ran.output.count("is run again in fresh processes") == 2


@pytest.mark.parametrize("when", ["before", "after_in_child"])
def test_a_fork_that_hangs_is_given_up(project, noted, monkeypatch, when):
    noted(f"""
    import time
    exec(compile("os.register_at_fork({when}=lambda: time.sleep(600))", "/site-packages/library.py", "exec"))
    def test_a(benchmark): benchmark(lib.work, "a")
    """)
    monkeypatch.setattr("pytest_accelbench.workers.group._FORK_TIME", 0.5)
    ran = project.gate("--accel-gate-time=1ms")
    assert ran.verdicts == {"test_a": "inconclusive"}
    assert "hung" in ran.prose.partition("cannot fork: ")[2]


def test_slow_first_calls_are_not_what_is_compared(project, noted):
    noted(
        """
    def after(cold, name):
        costs = iter(cold)
        return lambda: scripted.spend(next(costs, lib.COSTS[name] / 1000))
    def test_cold(benchmark): benchmark(after([0.3] * 3, "slower"))
    def test_warmed_up(benchmark): benchmark.pedantic(after([0.3] * 9, "slower"), warmup_rounds=9, rounds=20)
    def test_cold_in_the_head(benchmark): benchmark(after([0.001] * 7 + [0.1 * (lib.COSTS["slower"] - 1) + 0.001], "a"))
    """,
        slower=1,
    )
    project.costs(a=1, slower=5)
    assert project.gate().verdicts == {
        "test_cold": "regressed",
        "test_warmed_up": "regressed",
        "test_cold_in_the_head": "unchanged",
    }


def test_the_untimed_work_is_done_once_and_openmp_survives_a_fork(project, noted, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    notes = noted("""
    import torch
    X = torch.ones(512, 512).sin()
    def test_a(accelbench):
        note("run")
        def reference(x): return note("reference") or x @ x
        found = accelbench.using(reference=reference)(lambda x: lib.work("a") and x @ x, X)
        assert (found.flops, found.counts.ops, found.peak_memory, found.output.shape) == (2**28, 1, 2**20, X.shape)
    """)
    ran = project.gate("--accel-timeout=120s").passes(1)
    assert "fresh" not in ran.output
    assert len(notes("run")) == 3
    assert {each["pid"] for each in notes("reference")} == {notes("run")[0]["pid"]}


@pytest.mark.parametrize("sets_variable", [False, True])
def test_templates_preload_the_compiler_unless_a_test_configures_it(project, noted, sets_variable):
    notes = noted(f"""
    import sys, torch
    def test_a(benchmark, monkeypatch):
        note("loaded" if "torch._dynamo" in sys.modules else "absent")
        if {sets_variable}: monkeypatch.setenv("TORCHDYNAMO_VERBOSE", "1")
        import torch._dynamo
        assert torch._dynamo.config.verbose == {sets_variable}
        benchmark(lib.work, "a")
    """)
    project.gate().passes(1)
    assert (len(notes("absent")), len(notes("loaded"))) == ((3, 0) if sets_variable else (1, 2))


def test_a_long_single_call_is_made_once_in_each_pair(project, noted):
    notes = noted(
        """
    def test_a(benchmark): benchmark.pedantic(lambda: note("call") or lib.work("a"), rounds=1)
    """,
        a=2000,
    )
    project.costs(a=3000)
    project.gate().fails("test_a", "2 s -> 3 s")
    assert len(notes("call")) == len(notes("call", "base")) == 4


def test_cases_are_shared_among_devices_under_one_verdict(project, noted):
    conftest = """
        import contextlib
        from pytest_accelbench.backends.cpu import CpuBackend
        class Chips(CpuBackend):
            on_host = False
            def count(self): return 2
            def environment(self, index): return {"CHIP": str(index)}
        def pytest_accel_backends():
            chips = Chips("chip")
            chips.device_type = "cpu"
            return [chips]
    """
    project.write("conftest.py", conftest)
    notes = noted(
        """
    @pytest.mark.parametrize("name", lib.COSTS)
    def test_op(accelbench, name):
        note(name + os.environ["CHIP"])
        accelbench(lib.work, name)
    def test_plain(benchmark): benchmark(lib.work, "a")
    """,
        b=1,
        c=1,
    )
    project.costs(a=1, b=2, c=1)
    ran = project.gate("--accel=chip", "-n", "auto").fails("test_op[chip-fwd-fp32-eager-b]", "regressed +100.0%")
    assert list(ran.verdicts.values()) == ["regressed", "unchanged", "unchanged", "unchanged"]
    for side in ("base", "head"):
        assert [len(notes(name, side)) for name in ("a0", "b1", "c0", "a1", "b0", "c1")] == [3, 3, 3, 0, 0, 0]


def test_no_object_is_hidden_from_the_collector_while_it_is_timed(project, sample):
    project.write("test_it.py", sample("collecting").read_text())
    project.commit()
    assert "run again" not in project.gate().passes(1).output
