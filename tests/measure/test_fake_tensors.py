"""Fake and meta tensors compute nothing, so they are never timed."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pytest_accelbench import AccelError

pytestmark = pytest.mark.versions


def fake():
    with FakeTensorMode():
        return torch.ones(4, 4)


def meta():
    return torch.ones(4, 4, device="meta")


def test_a_measurement_under_the_mode_is_refused(accelbench):
    x = torch.ones(4, 4)
    with pytest.raises(AccelError, match="FakeTensorMode"), FakeTensorMode():
        accelbench(torch.sin, x)


@pytest.mark.parametrize("make", [fake, meta])
@pytest.mark.parametrize("source", ["argument", "closure", "call", "call_without_a_result"])
def test_they_are_refused_wherever_they_come_from(accelbench, make, source):
    x = make()
    call = {
        "argument": (torch.sin, x),
        "closure": (lambda: x.sin(),),
        "call": (lambda real: make().sin(), torch.ones(1)),
        "call_without_a_result": (lambda: make().sin().shape,),
    }
    with pytest.raises(AccelError, match=make.__name__):
        accelbench(*call[source])


def test_a_meta_module_with_real_inputs_is_refused(accelbench):
    with pytest.raises(AccelError, match=r"meta device.*to_empty"):
        accelbench(torch.nn.Linear(4, 4, device="meta"), torch.ones(4))


def test_a_call_may_work_out_a_shape_on_meta_tensors(accelbench):
    assert accelbench(lambda x: x.expand(meta().sin().T.shape) + 1, torch.ones(4)).output.shape == (4, 4)
