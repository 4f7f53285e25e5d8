import pytest
import torch
import torch._dynamo


@torch._dynamo.register_backend
def off_by_one(graph, inputs):
    return lambda *args: [each + 1 for each in graph(*args)]


@torch._dynamo.register_backend
def sorts_its_input(graph, inputs):
    return lambda x: graph(x.sort().values)


@torch._dynamo.register_backend
def needs_a_sorted_input(graph, inputs):
    def run(x):
        assert x[0] < x[1]
        return graph(x)

    return run


@torch._dynamo.register_backend
def is_off_at_one_point(graph, inputs):
    return lambda x: [each + 1e-3 * (x[0] == 3 * 0.75) for each in graph(x)]


@pytest.mark.accel(compile=["sorts_its_input", "needs_a_sorted_input", "is_off_at_one_point"])
def test_sorted(accelbench):
    accelbench(lambda x: x * 2, torch.arange(4.0))


@pytest.mark.accel(compile=["eager", "aot_eager", "off_by_one"])
def test_compiled(accelbench):
    accelbench(torch.nn.Linear(4, 4), torch.ones(4))
