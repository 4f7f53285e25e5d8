import pytest
import torch

from pytest_accelbench import AccelError

pytestmark = pytest.mark.accel(precision="fp32")


def test_a_packed_weight_passes(accelbench, device):
    a, b = torch.randn(8, 8), torch.randn(8, 8)
    packed = b.to(device)
    (note,) = accelbench.using(reference=lambda a, b: a.sin() @ b)(lambda a, b: a.sin() @ packed, a, b).notes
    assert "only some of its inputs" in note


def test_a_precomputed_product_fails(accelbench, device):
    a, b = torch.randn(8, 8), torch.randn(8, 8)
    product = (a @ b).to(device)
    with pytest.raises(AccelError, match="every input of a product"):
        accelbench.using(reference=torch.addmm)(lambda c, a, b: c + product, torch.randn(8), a, b)


def test_a_precomputed_order_fails(accelbench, device):
    x = torch.rand(8)
    order = x.argsort().to(device)
    with pytest.raises(AccelError, match="It holds a value"):
        accelbench.using(reference=lambda x: x[x.argsort()])(lambda x: x[order], x)
