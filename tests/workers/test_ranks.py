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


def pids(ran):
    return set(map(int, (ran.folder / "pids").read_text().split()))


def assert_all_gone(ran):
    for pid in pids(ran):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.fixture
def troubled(run_once, sample):
    return run_once(sample("two_ranks"), "-k", "not (all_fail or unsharded or test_group)", "--accel-timeout=15s")


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("test_fails", "rank 1 failed: AssertionError: only here"),
        ("test_dies", "rank 1 died from SIGABRT"),
        ("test_hangs", "rank 1 had not finished"),
    ],
)
def test_one_bad_rank_fails_its_test_by_name(troubled, name, phrase):
    troubled.fails(name, phrase)


@pytest.mark.parametrize("name", ["test_after", "test_last"])
def test_the_test_after_a_bad_rank_passes(troubled, name):
    troubled.passed(name)


def test_the_time_is_the_slowest_ranks(troubled):
    assert troubled.passed("test_slowest").figures("test_slowest")["median"] == pytest.approx(0.007)


def test_no_rank_outlives_a_troubled_run(troubled):
    assert_all_gone(troubled)


def test_ranks_start_once_even_if_an_assertion_fails_on_all(run, sample):
    ran = run(sample("two_ranks"), "-k", "all_fail").fails("test_all_fail_once[1]", "assert 1 != 1")
    assert len(pids(ran)) == 2
    assert_all_gone(ran)


def test_under_torchrun_rank_0_reports_for_all(run, sample, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags = "-k", "not (all_fail or dies or hangs or test_last)", "--accel-timeout=15s", "--accel-report=report.md"
    ran = run(sample("two_ranks"), *flags, via=TORCHRUN)
    ran.fails("test_fails", "rank 1 failed: AssertionError: only here")
    assert (list(ran.outcomes().values()).count("passed"), len(ran.rows)) == (4, 2), ran.output
    assert ran.output.count("test session starts") == 1
    assert "Failed: 2 benchmarks" in (ran.folder / "report.md").read_text()
    assert len(pids(ran)) == 2
    assert_all_gone(ran)
