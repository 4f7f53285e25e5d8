"""Sound calls that go through every stage, and raise no warning of their own."""

import pytest
import torch

pytestmark = pytest.mark.accel(mode=["fwd", "bwd", "fwd_bwd"])


@pytest.mark.accel(precision=["fp32", "tf32", "bf16", "amp", "keep"])
def test_layer(accelbench):
    layer = torch.nn.Linear(8, 8)
    accelbench.using(reference=layer, optimizer=torch.optim.AdamW)(layer, torch.randn(4, 8))


@pytest.mark.accel(compile="aot_eager", deterministic=True)
def test_compiled(accelbench):
    accelbench.compare({"a": torch.sin, "b": lambda x: x.float().sin()}, torch.randn(4, 8))
