"""A project's own markers of our names. Nothing here imports torch."""

import os
import sys

import pytest


@pytest.mark.fwd(port=80)
@pytest.mark.bwd
@pytest.mark.spmd(ranks=2)
@pytest.mark.accel(device="gpu")
def test_a(request):
    assert "torch" not in sys.modules
    assert "RANK" not in os.environ
    assert request.node.get_closest_marker("fwd").kwargs == {"port": 80}
