"""Every test between the first and the last fails, each at a later stage of measuring."""

import itertools

import pytest
import torch


def test_first(accelbench):
    accelbench(int)


def test_setup(accelbench):
    accelbench.using(setup=lambda: torch.ones(2))(torch.sin)


def test_memory(accelbench):
    accelbench(torch.empty, 2**50)


@pytest.mark.bwd
def test_no_gradient(accelbench):
    accelbench(torch.argmax, torch.ones(2))


@pytest.mark.parametrize("nth", range(2, 7))
def test_nth_call(accelbench, nth):
    calls = itertools.count(1)
    accelbench(lambda: 1 / (next(calls) - nth))


def test_meta(accelbench):
    x = torch.ones(2, device="meta")
    accelbench(lambda: x + x)


@pytest.mark.benchmark(timer=lambda: 1.0)
def test_zero(accelbench):
    accelbench(int)


@pytest.mark.benchmark(timer=lambda: float("nan"))
def test_nan(accelbench):
    accelbench(int)


@pytest.mark.accel(compile="aot_eager")
def test_late_compile(accelbench):
    calls = itertools.count()
    accelbench.using(setup=lambda: ((torch.ones(2 + (next(calls) > 7)),), {}))(lambda x: x * 2)


def test_twice(accelbench):
    accelbench(int)
    accelbench.using(flops=1)(int)


def test_later_assertion(accelbench):
    assert accelbench(int).output


def test_last(accelbench):
    accelbench(int)
