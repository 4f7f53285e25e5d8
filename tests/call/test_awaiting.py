"""Work that a call defers to a generator or a coroutine is timed as part of the call."""

import asyncio
import itertools

import pytest
import scripted
import torch

from pytest_accelbench import AccelError

pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def work(x):
    scripted.spend(0.001)
    return x * 2


def generator(x):
    yield work(x)
    yield work(x)


async def coroutine(x):
    await asyncio.sleep(0)
    return [work(x), work(x)]


async def async_generator(x):
    yield work(x)
    yield work(x)


def lazy_map(x):
    return map(work, [x, x])


def generator_in_a_dict(x):
    return {0: work(x), 1: generator(x)}


@pytest.mark.accel(mode=["fwd", "fwd_bwd"])
@pytest.mark.parametrize(
    ("fn", "units"), [(generator, 2), (coroutine, 2), (async_generator, 2), (lazy_map, 2), (generator_in_a_dict, 3)]
)
def test_deferred_work_is_timed_and_its_results_are_returned(accelbench, fn, units):
    measured = accelbench(fn, torch.ones(2))
    assert measured.median == pytest.approx(units * 0.001)
    assert measured.output[0].tolist() == [2, 2]


def test_an_endless_generator_is_refused(accelbench):
    with pytest.raises(AccelError, match="has not ended"):
        accelbench(lambda: (n for n in itertools.count()))
