"""A host-bound case whose inputs are moved after it is timed."""

import dataclasses

import fakecuda

from pytest_accelbench.measure.timing.sampling import sample


def sampler(targets, *settings):
    timings = sample(targets, *settings)
    targets[0].reallocate()
    return timings


def test_a(accelbench):
    context = accelbench._context
    context.coordination = dataclasses.replace(context.coordination, sampler=sampler)
    assert "host-bound" in accelbench(lambda: fakecuda.driver.launch(1e-3, on_host=2e-3)).flags
