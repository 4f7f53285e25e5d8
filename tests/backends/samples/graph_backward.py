"""Backward passes whose nodes remember the stream on which they were made."""

import collections

import fakecuda
import pytest
import torch


def nodes(node):
    return [node, *(each for child, _ in node.next_functions if child for each in nodes(child))]


@pytest.mark.accel(mode=["bwd", "fwd_bwd"])
@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("holder", [list, lambda items: collections.UserDict(enumerate(items))])
def test_a(accelbench, changes, holder):
    def call(batch, layer):
        gpu, x = fakecuda.driver, batch[0]
        output = layer(x.mul_(2) if changes else x)
        output.register_hook(lambda _: gpu.launch(1e-3))
        for node in nodes(output.grad_fn):  # Backward runs each on the stream on which it was made.
            gpu.current_stream().wait_stream(node.metadata.setdefault("stream", gpu.current_stream()))
        return output

    assert accelbench(call, holder([torch.ones(2, 2)]), torch.nn.Linear(2, 2)).median == pytest.approx(1e-3)
