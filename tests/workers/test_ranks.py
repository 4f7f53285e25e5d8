import os

import pytest

TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
    "--standalone",
    "--local-addr=127.0.0.1",
)
PRELUDE = """
import os, signal, time, pytest, torch, torch.distributed as dist, scripted
RANK = int(os.environ.get("RANK", -1))
def together():
    with open("pids", "a") as pids: print(os.getpid(), file=pids)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2
"""
COMMON = """
    @pytest.mark.spmd
    @pytest.mark.benchmark(timer=scripted.clock)
    def test_slowest(accelbench, mesh):
        def step(x):
            scripted.spend([0.001, 0.007][RANK])
            dist.all_reduce(x.clone())
        from pytest_accelbench import shard
        (shard(torch.ones(4), mesh, ("data",)) * 2).full_tensor()
        measured = accelbench(step, torch.ones(2))
        assert measured.median == pytest.approx(0.007) and measured.counts.collectives == 1
    @pytest.mark.spmd
    def test_fails():
        assert RANK != 1, "only here"
        together()
    @pytest.mark.spmd
    def test_after(mesh):
        together()
        from pytest_accelbench import shard
        assert (shard(torch.ones(4), mesh, ("data",)) * 2).full_tensor().tolist() == [2] * 4
"""


def assert_all_gone(pytester):
    for pid in (pytester.path / "pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_one_bad_rank_fails_its_test_by_name(run, pytester):
    source = """
    @pytest.mark.spmd
    def test_dies():
        together()
        if RANK == 1: os.kill(os.getpid(), signal.SIGABRT)
        together()
    @pytest.mark.spmd
    def test_hangs():
        together()
        if RANK == 1: time.sleep(1000)
        together()
    @pytest.mark.spmd
    def test_last(): together()
    """
    ran = run(COMMON + source, "--accel-timeout=15s", prelude=PRELUDE)
    ran.fails("test_fails", "rank 1 failed: AssertionError: only here").fails("test_dies", "rank 1 died from SIGABRT")
    ran.fails("test_hangs", "rank 1 had not finished")
    assert list(ran.outcomes().values()).count("passed") == 3, ran.output
    assert ran.figures("test_slowest")["median"] == pytest.approx(0.007)
    assert_all_gone(pytester)


def test_ranks_start_once_even_if_an_assertion_fails_on_all(run, pytester):
    source = """
        @pytest.mark.spmd
        @pytest.mark.parametrize("n", range(3))
        def test_a(n):
            together()
            assert n != 1
    """
    run(source, prelude=PRELUDE).fails("test_a[1]", "assert 1 != 1")
    assert len(set((pytester.path / "pids").read_text().split())) == 2
    assert_all_gone(pytester)


def test_under_torchrun_rank_0_reports_for_all(run, pytester, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    source = """
    def test_unsharded(accelbench):
        assert RANK == 0
        accelbench(int)
    def test_group(process_group): together()
    """
    ran = run(COMMON + source, "--accel-timeout=30s", "--accel-report=report.md", via=TORCHRUN, prelude=PRELUDE)
    ran.fails("test_fails", "rank 1 failed: AssertionError: only here")
    assert (list(ran.outcomes().values()).count("passed"), len(ran.rows)) == (4, 2), ran.output
    assert ran.output.count("test session starts") == 1
    assert "Failed: 2 benchmarks" in (pytester.path / "report.md").read_text()
    assert len(set((pytester.path / "pids").read_text().split())) == 2
    assert_all_gone(pytester)
