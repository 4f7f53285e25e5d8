"""Calls that a CUDA graph can and cannot replay."""

import fakecuda
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel


class Layer(torch.nn.Linear):
    def forward(self, x):
        fakecuda.driver.launch(1e-3)
        return super().forward(x)


x = torch.ones(2, 2)
training = pytest.mark.accel(mode="fwd_bwd")


def test_setup(accelbench):
    accelbench.using(setup=lambda: ((x,), {}))(Layer(2, 2))


def test_item(accelbench):
    accelbench(lambda: fakecuda.driver.item())


@training
def test_adamw(accelbench):
    accelbench.using(optimizer=torch.optim.AdamW)(Layer(2, 2), x)


@training
def test_sgd(accelbench):
    assert accelbench.using(optimizer=torch.optim.SGD)(Layer(2, 2), x).median == pytest.approx(1e-3)


@training
def test_ddp(accelbench, process_group):
    accelbench(DistributedDataParallel(Layer(2, 2)), x)


def test_compared(accelbench):
    launch, item = lambda: fakecuda.driver.launch(1e-3), lambda: fakecuda.driver.item()
    assert list(accelbench.using(check=False).compare({"waits": item, "queues": launch})) == ["queues"]
