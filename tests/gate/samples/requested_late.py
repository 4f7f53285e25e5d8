import lib
import pytest
import scripted


@pytest.mark.benchmark(timer=scripted.clock, max_time=0.005)
def test_late(request):
    request.getfixturevalue("benchmark").pedantic(lib.work, ("a",))
