"""FLOPs and bytes are not known where some of the work cannot be seen."""

import pytest
import torch

from pytest_accelbench._compat.torch import OperatorSpy
from pytest_accelbench.backends.cpu import CpuBackend
from pytest_accelbench.backends.work import Work
from pytest_accelbench.count.operators import OperatorCounter
from pytest_accelbench.count.traffic import least_bytes

pytestmark = pytest.mark.versions


def kernel_product(x):
    """Like a Triton kernel, this writes its result with no operator."""
    product = torch.empty_like(x)
    product.numpy()[:] = x.numpy() @ x.numpy()
    return product


@pytest.mark.parametrize(
    "fn", [lambda x: kernel_product(x).T @ x, lambda x: kernel_product(x @ x)], ids=["read", "kept"]
)
def test_a_kernel_that_is_no_operator_makes_the_flops_unknown(accelbench, fn):
    assert accelbench(fn, torch.ones(4, 4)).flops is None


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.mm(x, x, out=torch.empty_like(x)).sin(),
        lambda x: torch.empty_like(x).T.copy_(x) @ x,
        lambda x: torch.ones_like(torch.empty_like(x)) @ x,
        lambda x: torch.dropout(x, 0.5, True) @ x,
    ],
)
def test_new_memory_that_an_operator_writes_leaves_the_flops_known(accelbench, fn):
    assert accelbench(fn, torch.ones(4, 4)).flops == 2 * 4**3


def test_a_spy_within_the_count_changes_no_count():
    x, seen = torch.ones(2, requires_grad=True), []

    def step():
        torch.autograd.backward(x.exp().sum())
        x.grad = None

    def spied():
        with OperatorSpy(lambda operator, *_: seen.append(operator)):
            step()

    plain, nested = (OperatorCounter(Work(each), CpuBackend("cpu")).ops for each in (step, spied))
    assert plain == nested == len(seen)


@pytest.mark.parametrize(("idle", "expected"), [(1, 3 * 64 * 4), (64, None)])
def test_a_large_input_that_no_operator_reads_makes_the_bytes_unknown(accelbench, monkeypatch, idle, expected):
    found = []

    def count_bytes(implementation):
        found.append(least_bytes(implementation.step, implementation.work(eager=True)))

    monkeypatch.setattr("pytest_accelbench.measure.pipeline.check_steadiness", count_bytes)
    accelbench(lambda x, experts: x * experts[0], torch.ones(64), [torch.ones(64), torch.ones(idle)])
    assert found == [expected]
