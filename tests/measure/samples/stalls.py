import itertools

import pytest
from scripted import spend

calls = itertools.count()


def stalls():
    spend(1.01e-3 if next(calls) % 50 == 0 else 1e-5)


@pytest.mark.accel(latency=True)
@pytest.mark.accel_budget(time="20us", p99="500us")
def test_over(accelbench):
    accelbench(stalls)


@pytest.mark.accel(latency=True)
@pytest.mark.accel_budget(p99="2ms")
def test_within(accelbench):
    accelbench(stalls)


@pytest.mark.accel_budget(p99="2ms")
def test_batched(accelbench):
    accelbench(stalls)


def test_tokens(accelbench):
    accelbench.using(items=4096, unit="tokens")(spend, 2e-3)
