import pytest
import torch

calls = []
torch._dynamo.register_backend(lambda graph, inputs: calls.append(1) or graph.forward, name="counts_calls")


@pytest.mark.accel(compile="counts_calls")
def test_it(accel_metrics, accelbench):
    assert accelbench(lambda x: x.sin(), torch.ones(4)).counts.graphs == len(calls) == 1
    accel_metrics.assert_compiles(equals=1)
