import pytest
import torch
import torch._dynamo


@torch._dynamo.register_backend
def off_by_one(graph, inputs):
    return lambda *args: [each + 1 for each in graph(*args)]


@pytest.mark.accel(compile=["eager", "aot_eager", "off_by_one"])
def test_compiled(accelbench):
    accelbench(torch.nn.Linear(4, 4), torch.ones(4))
