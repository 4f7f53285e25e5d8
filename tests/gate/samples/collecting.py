import gc

import pytest
import scripted


@pytest.mark.benchmark(timer=scripted.clock)
def test_a(benchmark):
    def work():
        assert gc.get_freeze_count() == 0
        scripted.spend(0.01)

    benchmark(work)
