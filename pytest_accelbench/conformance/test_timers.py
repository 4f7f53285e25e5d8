"""Each of the device's timers."""

from functools import partial

import pytest
import torch

from ..backends.work import Timer
from ..options import MODES
from . import probes
from .outcomes import lacking
from .ratios import check_ratio
from .subject import Subject
from .workload import chain, fetch_time, operands, size_for, summed_chain

# Work that must be left out is four times the rest. Leaving it in reads 3 or more.
_LEFT_OUT = (0.6, 1.6)


@pytest.mark.parametrize("mode", MODES)
def test_time_agrees_with_a_fetch(subject: Subject, timer: str, mode: str) -> None:
    subject.report(probes.time(subject, timer, mode))


def test_time_scales_with_work(subject: Subject, timer: str) -> None:
    width, links = size_for(subject.backend)

    def check(thrice: Timer, once: Timer) -> str:
        return check_ratio(partial(thrice, 1), partial(once, 1), (2.25, 4), "a third of the work")

    functions = summed_chain(3 * links), summed_chain(links)
    subject.report(subject.timing(check, functions, operands(width, subject.device), timer=timer))


def test_every_call_of_a_batch_is_timed(subject: Subject, timer: str) -> None:
    width, links = size_for(subject.backend)

    def check(timed: Timer) -> str:
        return check_ratio(partial(timed, 3), partial(timed, 1), _LEFT_OUT, "a single call")

    subject.report(subject.timing(check, [summed_chain(links)], operands(width, subject.device), timer=timer))


def test_queued_setup_is_not_timed(subject: Subject, timer: str) -> None:
    if timer == "cudagraph":
        lacking("a CUDA graph cannot replay setup=")
    width, links = size_for(subject.backend)
    fn, (x, weight) = summed_chain(links), operands(width, subject.device)

    def check(timed: Timer) -> str:
        return check_ratio(partial(timed, 1), partial(fetch_time, fn, x, weight), _LEFT_OUT, "a fetch without it")

    subject.report(subject.timing(check, [fn], timer=timer, setup=lambda: ((chain(x, weight, 4 * links), weight), {})))


def test_backward_excludes_forward(subject: Subject, timer: str) -> None:
    width, links = size_for(subject.backend)
    short = summed_chain(max(1, links // 2))

    def long(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """It has the backward of `short`."""
        with torch.no_grad():
            shift = chain(x, weight, 8 * max(1, links // 2))
        return short(x + shift, weight)

    def check(after_long: Timer, after_short: Timer) -> str:
        return check_ratio(partial(after_long, 1), partial(after_short, 1), _LEFT_OUT, "that of a short forward")

    subject.report(subject.timing(check, [long, short], operands(width, subject.device), mode="bwd", timer=timer))
