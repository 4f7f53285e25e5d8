import pytest
from scripted import spend


@pytest.mark.parametrize("n", range(3))
def test_it(accelbench, n):
    accelbench(spend, 1e-3)
