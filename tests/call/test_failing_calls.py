"""A call that cannot be measured fails its own case, with the cause, and saves no row."""

import itertools

import pytest
import torch

from pytest_accelbench import AccelError
from pytest_accelbench.backends.work import Work
from pytest_accelbench.count.operators import OperatorCounter
from pytest_accelbench.verify.reference import host


def test_a_second_measurement_is_refused(accelbench):
    accelbench(int)
    with pytest.raises(AccelError, match="one measurement"):
        accelbench.using(flops=1)(int)


@pytest.mark.parametrize("nth", range(2, 7))
def test_an_error_in_a_later_call_reaches_the_test(accelbench, nth):
    calls = itertools.count(1)
    with pytest.raises(ZeroDivisionError):
        accelbench(lambda: 1 / (next(calls) - nth))


@pytest.mark.versions
def test_work_on_another_device_is_refused():
    x = torch.ones(2, device="meta")  # The only other device that every machine has. A case refuses it sooner.
    with pytest.raises(AccelError, match="ran on meta, but this case is on cpu"):
        OperatorCounter(Work(lambda: x + x), host()).check_device(None)


@pytest.mark.benchmark(timer=lambda: 1.0)
def test_a_timer_that_stands_still_is_refused(accelbench):
    with pytest.raises(AccelError, match="timer read zero"):
        accelbench(int)


@pytest.mark.benchmark(timer=lambda: float("nan"))
def test_a_timer_that_reads_nan_is_refused(accelbench):
    with pytest.raises(AccelError, match="timer read nan"):
        accelbench(int)


def test_setup_must_return_args_and_kwargs(accelbench):
    with pytest.raises(AccelError, match=r"\(args, kwargs\)"):
        accelbench.using(setup=lambda: torch.ones(2))(torch.sin)


@pytest.mark.versions
def test_a_case_that_fails_at_any_stage_saves_no_row_and_spares_the_others(run, sample):
    ran = run(sample("failing_calls")).fails("test_memory", "Out of memory on cpu")
    passed = [name for name, outcome in ran.outcomes().items() if outcome == "passed"]
    assert [name.partition("[")[0] for name in passed] == ["test_first", "test_last"]
    assert list(ran.rows) == passed
