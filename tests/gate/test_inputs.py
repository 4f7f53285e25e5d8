"""\"The inputs differ" means that they do."""

import functools
from argparse import Namespace

import numpy as np
import pytest
import torch

from pytest_accelbench._util.signature import arguments
from pytest_accelbench.gate.evidence.inputs import InputCheck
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
    assert InputCheck(same_test=False).difference(base, head) is None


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
    assert phrase in InputCheck(same_test=False).difference(base, head)


@pytest.mark.parametrize("make", [int, np.ones, lambda n: {str(n): 1}])
def test_what_the_head_itself_varies_is_random(make):
    check = InputCheck(same_test=False)
    assert check.difference(call(x=make(1), n=1), call(x=make(2), n=1))
    assert check.difference(call(x=make(3), n=1), call(x=make(4), n=1)) is None
    assert check.difference(call(x=make(5), n=2), call(x=make(6), n=1)) == "the inputs differ: n was 2 and is 1"


def test_under_one_test_a_modules_shapes_are_the_codes_doing():
    assert InputCheck(same_test=True).difference(call(torch.nn.Linear(2, 3)), call(torch.nn.Linear(2, 4))) is None
