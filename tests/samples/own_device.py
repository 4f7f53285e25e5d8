"""The project's own `device`, as a parameter and as a fixture."""

import pytest
import torch


@pytest.mark.parametrize("device", ["cpu"])
def test_parameter(accelbench, device):
    assert device == "cpu"
    assert accelbench(torch.sin, torch.ones(2)).output.is_cpu


class TestFixture:
    @pytest.fixture
    def device(self, request):
        return "phone" if "bad" in request.node.name else torch.device("cpu")

    def test_fixture(self, accelbench, device):
        accelbench(torch.sin, torch.ones(2))

    def test_bad(self, accelbench, device):
        pass
