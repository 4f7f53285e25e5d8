import pytest
import torch
from checking import fails, passes

from pytest_accelbench.suite.ops.test_layer_norm import EPSILON, layer_norm, reference

pytestmark = pytest.mark.accel(mode="fwd_bwd", precision="bf16", threads=1)


def arguments():
    return torch.randn(4096, 32) + 1, torch.randn(32), torch.randn(32)


@pytest.mark.versions
def test_the_shipped_layer_norm_passes_on_one_thread(accelbench):
    assert not passes(accelbench, reference, layer_norm, *arguments())


def test_torchs_own_bfloat16_sums_are_still_caught(accelbench):
    """When this fails, torch sums in float32, and the shipped op needs no special case."""

    def plain(x, scale, shift):
        return torch.nn.functional.layer_norm(x, scale.shape, scale, shift, EPSILON)

    fails(accelbench, "the gradient of scale", reference, plain, *arguments())
