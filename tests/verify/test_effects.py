"""Everything that a call returns and writes is compared with the reference."""

import threading
import time

import numpy
import pytest
import torch
from checking import Box, fails, operands, passes
from torch import nn

WRAPPERS = {
    "object": lambda y: Box(inner=[Box(y=y)]),
    "numpy array": torch.Tensor.numpy,
    "numpy scalar": lambda y: y.sum().numpy()[()],
    "string": lambda y: str(y.argmax()),
    "number in an object": lambda y: Box(top=int(y.argmax())),
    "array of objects": lambda y: numpy.array([Box(y=y)]),
    "array of strings": lambda y: numpy.array([str(y.argmax())]),
    "dict view": lambda y: {"y": y}.values(),
    "sparse": torch.Tensor.to_sparse,
}


@pytest.mark.versions
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrong_value_fails_whatever_holds_it(accelbench, wrap):
    fails(accelbench, r"output\[1\]", lambda x: (x, wrap(x + 1)), lambda x: (x, wrap(-x)), torch.randn(8))


def test_what_cannot_be_compared_is_noted(accelbench):
    def fn(x):
        return x + 1, threading.Lock(), Box(at=time.perf_counter_ns())

    notes = passes(accelbench, fn, fn, torch.randn(8))
    assert "output[1] (a lock)" in notes
    assert "output[2].at (it differs" in notes


def test_the_summary_shows_what_was_not_compared(run, sample):
    assert "not compared with the reference: output[1] (a lock)" in run(sample("returns_a_lock")).passes(1).prose


def test_an_extra_output_within_an_object_is_noted(accelbench):
    assert "output[1].y" in passes(accelbench, torch.sin, lambda x: (x.sin(), Box(y=x)), torch.randn(8))


def test_an_argument_that_only_the_reference_writes_fails(accelbench):
    def fused(x, residual):
        return residual.add_(x).sin(), residual

    fails(accelbench, "after the call, r is", fused, lambda x, r: ((r + x).sin(), r + x), *operands())


def test_an_overwritten_input_fails(accelbench):
    fails(accelbench, "b is overwritten", torch.mm, lambda a, b: (a @ b, b.zero_())[0], *operands())


def test_an_argument_that_the_reference_never_reads_may_be_a_workspace(accelbench):
    notes = passes(accelbench, lambda x, _: x * 2, lambda x, scratch: scratch.copy_(x) * 2, *operands())
    assert "scratch (the reference does not write it)" in notes


def test_a_kernel_may_work_in_place(accelbench):
    assert not passes(accelbench, torch.relu, torch.relu_, torch.randn(8))


def test_unwritten_parts_of_an_out_argument_do_not_widen_the_allowance(accelbench):
    def writing(value):
        def fn(out):
            out[:2].fill_(value)

        return fn

    fails(accelbench, "out is", writing(1), writing(2), torch.full((8,), 1e30))


def test_an_argument_that_only_the_reference_grows_fails(accelbench):
    def append(x, cache):
        cache.rows.append(x * 2)
        return x + 1

    fails(accelbench, r"cache.rows\[0\] is not there", append, lambda x, cache: x + 1, torch.ones(2), Box(rows=[]))


@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential], ids=["same names", "other names"])
def test_a_wrong_buffer_fails(accelbench, wrap):
    fails(accelbench, "running_mean is", wrap(nn.BatchNorm1d(8)), nn.BatchNorm1d(8, momentum=0.2), torch.randn(4, 8))


@pytest.mark.versions
@pytest.mark.fwd_bwd
def test_a_model_that_trains_passes_and_keeps_its_steps(accelbench):
    def make():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))

    model = accelbench.build(make)
    assert not passes(accelbench, make(), model, torch.randn(4, 8), optimizer=lambda each: torch.optim.SGD(each, 0.01))
    assert model[1].num_batches_tracked > 5


@pytest.mark.versions
@pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])
def test_a_jagged_tensor_is_compared(accelbench):
    batch = torch.nested.nested_tensor([torch.randn(n, 4) for n in (1, 3)], layout=torch.jagged)
    assert not passes(accelbench, torch.sin, torch.sin, batch)
