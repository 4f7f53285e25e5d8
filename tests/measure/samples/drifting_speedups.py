"""A machine whose speed doubles and halves every 30 ms, and a backend that makes a call take a third of the time."""

import pytest
import scripted
import torch

share = 1


@torch.library.custom_op("speedup_test::work", mutates_args=())
def work(x: torch.Tensor, seconds: float) -> torch.Tensor:
    scripted.spend(seconds * share * (1 + int(scripted.now / 0.03) % 2))
    return x + 1


work.register_fake(lambda x, seconds: torch.empty_like(x))


@torch._dynamo.register_backend
def faster(graph, inputs):
    def call(*args):
        global share
        share = 1 / 3
        try:
            return graph(*args)
        finally:
            share = 1

    return call


def taking(seconds):
    return lambda x: torch.ops.speedup_test.work(x, seconds)


@pytest.mark.accel(compile=["eager", "faster"])
def test_alone(accelbench):
    accelbench(taking(3e-3), torch.ones(4))


@pytest.mark.accel(compile=["eager", "faster"])
def test_compared(accelbench):
    accelbench.compare({"slow": taking(4e-3), "my::quick": taking(2e-3)}, torch.ones(4))


@pytest.mark.accel(compile="eager")
def test_own(accelbench):
    accelbench(torch.compile(taking(3e-3), backend="faster"), torch.ones(4))
