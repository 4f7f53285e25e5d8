import lib
import pytest
import scripted

IS_HEAD = False
pytestmark = pytest.mark.benchmark(timer=scripted.clock)


def test_new_signature_and_slower(benchmark):
    benchmark(lib.signed, 1, *["fast"] * IS_HEAD)


def test_new_signature(benchmark):
    benchmark(lib.signed, 0, *["fast"] * IS_HEAD)


def test_shrunk_list_and_slower(benchmark):
    rows = [0] * (10 if IS_HEAD else 100)
    benchmark(lambda: lib.per_row(len(rows)))


def test_shrunk_number_and_slower(benchmark):
    rows = 10 if IS_HEAD else 100
    benchmark(lambda: lib.per_row(rows))


def test_shrunk_just_enough_to_hide_it(benchmark):
    rows = 100 if IS_HEAD else 300
    benchmark(lambda: lib.per_row(rows))


def test_shrunk_number(benchmark):
    rows = 10 if IS_HEAD else 100
    benchmark(lambda: lib.steady(rows))


def test_enlarged_list(benchmark):
    rows = [0] * (1000 if IS_HEAD else 100)
    benchmark(lambda: lib.steady(len(rows)))
