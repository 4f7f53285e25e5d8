import pytest

from pytest_accelbench._util.units import format_time


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0 s"), (5e-10, "0.5 ns"), (999.4e-6, "999 us"), (999.6e-6, "1 ms"), (1234.5, "1234 s")]
)
def test_a_time_takes_the_unit_that_it_rounds_to(seconds, text):
    assert format_time(seconds) == text
