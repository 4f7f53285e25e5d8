"""What goes wrong in a case is noticed, and stays in that case."""

import pytest
import torch

from ..errors import AccelError
from .outcomes import fail, first_line, lacking
from .subject import Subject

_SIDE = 2**24  # A square of float32 is 1 PiB, which is more than any process can even address.


def _layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight).relu() * 2


def _wrong_in_one_element(x: torch.Tensor, weight: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    return _layer(x, weight) + offset


def _wrong_in_its_gradient(x: torch.Tensor, weight: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
    return _layer(x + 0.1 * (x - x.detach()), weight)


def _operands() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(32, 32), torch.randn(32, 32)


def test_a_right_kernel_agrees_with_the_host(subject: Subject) -> None:
    with subject.case("fwd_bwd", verify=True) as accelbench:
        accelbench.using(reference=lambda x, weight: 2 * torch.mm(x, weight).relu())(_layer, *_operands())
    subject.report("its result and gradients")


@pytest.mark.parametrize("mode", ["fwd", "bwd"])
def test_a_wrong_kernel_is_caught(subject: Subject, mode: str) -> None:
    wrong, what = {
        "fwd": (_wrong_in_one_element, "one element in 1,024 that is off by 0.1"),
        "bwd": (_wrong_in_its_gradient, "a gradient that is off by 10%"),
    }[mode]
    offset = torch.zeros(32, 32)
    offset[-1, -1] = 0.1
    try:
        with subject.case(mode) as accelbench:
            accelbench.using(reference=lambda x, weight, _: _layer(x, weight))(wrong, *_operands(), offset)
    except AccelError as error:
        if "disagrees with the reference" not in str(error):
            raise
    else:
        fail(f"it missed {what}")
    subject.report(what)


def test_the_next_case_survives_running_out_of_memory(subject: Subject) -> None:
    try:
        with subject.case() as accelbench:
            accelbench(lambda x: x * torch.ones(_SIDE, _SIDE, device=x.device), torch.ones(()))
    except Exception as error:
        if not subject.backend.is_out_of_memory(error):
            fail(f"the backend does not take this for running out of memory: {first_line(error)}")
    else:
        lacking("it accepted a tensor of 1 PiB")
    with subject.case() as accelbench:
        found = accelbench(torch.neg, torch.arange(3.0)).output.cpu().tolist()
    if found != [0, -1, -2]:
        fail(f"the next case gave {found}; it should be [0, -1, -2]")
    subject.report("1 PiB was refused")
