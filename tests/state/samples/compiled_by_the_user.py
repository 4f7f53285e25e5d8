import functools

import pytest
import torch
from torch import nn

compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


def in_place(model):
    model.compile(backend="aot_eager")
    return model


def forward(model):
    model.forward = compiled(model.forward)
    return model


def wrapper(model):
    return compiled(model)


def method(model):
    return compiled(model.forward)


def inner(model):
    return nn.Sequential(compiled(model))


@pytest.mark.accel(precision="bf16")
@pytest.mark.parametrize("spelling", [in_place, forward, wrapper, method, inner])
def test_compiled(accelbench, spelling):
    model = Block(4, 4)
    fn = spelling(model)
    measured = accelbench.using(reference=fn)(fn, torch.ones(4))
    assert (measured.counts.graphs, measured.output.dtype, model.weight.dtype) == (1, torch.bfloat16, torch.float32)
