"""Our `bwd` and the project's `fwd`, on one test."""

import pytest
import torch


@pytest.mark.bwd
@pytest.mark.fwd(port=80)
def test_both(accelbench, request):
    assert accelbench.case.mode == "bwd"
    assert request.node.get_closest_marker("fwd").kwargs == {"port": 80}
    accelbench(torch.sin, torch.ones(2))
