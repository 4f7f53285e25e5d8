import inspect

import lib
import pytest
import scripted
from notes import note

IS_HEAD = False
pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def test_inputs(benchmark):
    benchmark(lambda rows: lib.work("same"), [0] * (3 if IS_HEAD else 2))


def test_base_fails(benchmark):
    benchmark(lib.work, "same")
    assert IS_HEAD, "broken at the base"


@pytest.mark.accel(threshold="50%")
def test_lenient(benchmark):
    benchmark(lib.work, "slower")


def test_pedantic(benchmark):
    def setup():
        scripted.spend(1)
        return ("slower",), {}

    has_teardown = "teardown" in inspect.signature(benchmark.pedantic).parameters
    more = {"teardown": lambda name: scripted.spend(1)} if has_teardown else {}
    assert benchmark.pedantic(lib.work, setup=setup, **more) == "slower"


def test_ordinary():
    note("ordinary")
