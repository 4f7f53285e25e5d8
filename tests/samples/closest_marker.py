"""One keyword given by both the module and the test."""

import pytest
import torch

pytestmark = pytest.mark.accel(mode="bwd", precision="fp64")


@pytest.mark.accel(precision="bf16")
def test_a(accelbench):
    case = accelbench.case
    assert (case.device.type, case.mode, case.precision, case.size) == ("cpu", "bwd", "bf16", "small")
    with pytest.raises(AttributeError):
        case.mode = "fwd"
    accelbench(torch.sin, torch.ones(2))
