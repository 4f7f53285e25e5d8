"""\"The inputs differ" means that they do."""

import functools
from argparse import Namespace

import numpy as np
import pytest
import torch

from pytest_accelbench._util.signature import arguments
from pytest_accelbench.gate.evidence.inputs import Basis, InputCheck
from pytest_accelbench.measure.timing.sampling import CallInfo


def call(fn=print, /, *args, **kwargs):
    return CallInfo("", {}, arguments=arguments(fn, args, kwargs))


@pytest.mark.parametrize(
    ("base", "head"),
    [
        (call(a=1, b=2), call(b=2, a=1)),
        (call(print, 1, {"x": 1, "y": 2}), call(print, 1.0, {"y": 2, "x": np.int64(1)})),
        (call(print, torch.zeros(2), "/one/tree"), call(print, torch.ones(2), "/another")),
        (call(functools.partial(print, 1)), call(print, 1)),
        (call(torch.nn.Linear(2, 3)), call(torch.nn.Sequential(torch.nn.Linear(2, 3)))),
    ],
)
def test_the_same(base, head):
    assert InputCheck(Basis.OWN_TESTS).difference(base, head) is None


@pytest.mark.parametrize(
    ("base", "head", "phrase"),
    [
        (call(rows=2), call(columns=2), "columns was absent and is 2"),
        (call(rows=2, columns=3), call(rows=3, columns=2), "rows was 2 and is 3"),
        (call(torch.nn.Linear(2, 3)), call(torch.nn.Linear(2, 4)), "the module was a module of float32[3, 2]"),
        (call(print, torch.nn.Linear(2, 3)), call(print, torch.nn.Linear(2, 4)), "args[0] was a module"),
        (call(print, *range(30), 1), call(print, *range(30), 2), "args[30] was 1 and is 2"),
        (call(print, [*range(999), 1]), call(print, [*range(999), 2]), "args[0] was 1000 values"),
        (call(print, torch.float16), call(print, torch.float32), "was torch.float16"),
        (call(print, Namespace(n=1)), call(print, Namespace(n=2)), "args[0]['n'] was 1"),
        (call(print, "a" * 99 + "b"), call(print, "a" * 100), "was str[100]"),
        (call(print, True), call(print, 1), "was True"),
    ],
)
def test_different(base, head, phrase):
    assert phrase in InputCheck(Basis.OWN_TESTS).difference(base, head)


@pytest.mark.parametrize("make", [int, np.ones, lambda n: {str(n): 1}])
def test_what_the_head_itself_varies_is_random(make):
    check = InputCheck(Basis.OWN_TESTS)
    assert check.difference(call(x=make(1), n=1), call(x=make(2), n=1))
    assert check.difference(call(x=make(3), n=1), call(x=make(4), n=1)) is None
    assert check.difference(call(x=make(5), n=2), call(x=make(6), n=1)) == "the inputs differ: n was 2 and is 1"


def test_under_one_test_a_modules_shapes_are_the_codes_doing():
    assert InputCheck(Basis.NEW_TEST).difference(call(torch.nn.Linear(2, 3)), call(torch.nn.Linear(2, 4))) is None


def closing_over(data):
    return call(lambda: print(data))


def checked(base, head, basis=Basis.OWN_TESTS):
    check = InputCheck(basis)
    return check.difference(base, head), check.other_values


@pytest.mark.parametrize("make", [torch.ones, np.ones, lambda n: [0] * n, lambda n: {"x": torch.ones(n)}, bytes])
def test_data_of_another_size_in_a_closure_is_another_input(make):
    assert checked(closing_over(make(100)), closing_over(make(10)))[0].startswith(
        "the inputs differ: the captured data"
    )


class Config:
    def __init__(self, rows):
        self.rows = rows

    def run(self):
        pass


@pytest.mark.parametrize(
    ("base", "head"),
    [
        (closing_over(100), closing_over(10)),
        (call(lambda: print(100)), call(lambda: print(10))),
        (call(lambda rows=100: 0), call(lambda rows=10: 0)),
        (call(print, Config(100)), call(print, Config(10))),
        (call(Config([0] * 100).run), call(Config([0] * 10).run)),
        (closing_over([0] * 100), call(lambda renamed=(0,): 0)),
    ],
)
def test_a_value_that_may_be_an_input_or_the_code_is_noted(base, head):
    difference, values = checked(base, head)
    assert (difference, bool(values)) == (None, True)
    assert checked(base, head, Basis.NEW_TEST) == (None, "")


def test_what_a_librarys_function_captures_is_the_code():
    library = {}
    exec(compile("def make(table): return lambda: table", "library.py", "exec"), library)
    assert checked(call(library["make"]([0])), call(library["make"]([0, 0]))) == (None, "")


def test_a_closure_may_hold_itself():
    data = []
    data.append(data)
    assert checked(closing_over(data), closing_over(data)) == (None, "")


def test_a_captured_log_that_varies_does_not_turn_off_the_counts():
    check = InputCheck(Basis.OWN_TESTS)
    check.difference(closing_over([0]), closing_over([0] * 2))
    assert (check.difference(closing_over([0]), closing_over([0] * 3)), check.random_shapes) == (None, set())
