"""What only CUDA has. On other devices this file is left out."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from .._util.units import format_time
from ..backends.work import Timer
from ..options import MODES
from . import probes
from .kernel_time import kernel_time
from .outcomes import inconclusive, lacking
from .ratios import check_ratio
from .subject import Subject
from .workload import chain, fetch_time, operands, size_for

_MICROSECONDS = (5, 10, 20, 50, 200, 1000, 5000)
_AIM, _AIM_FROM = 0.03, 20


def _require_triton(subject: Subject) -> None:
    if not find_spec("triton"):
        lacking("Triton is not installed")
    if torch.version.cuda and torch.cuda.get_device_capability(subject.device) < (7, 0):
        lacking("the GPU is too old for Triton")


@pytest.mark.parametrize("mode", MODES)
def test_a_layer_is_still_right_once_it_has_been_timed(subject: Subject, timer: str, mode: str) -> None:
    with subject.case(mode, timer=timer, verify=True) as accelbench:
        measured = accelbench(torch.nn.Linear(512, 512), torch.randn(512, 512))
    subject.report(format_time(measured.median or 0))


@pytest.mark.parametrize("ending", ["joined", "left_running"])
def test_work_on_a_side_stream_is_timed(subject: Subject, timer: str, ending: str) -> None:
    if timer == "cudagraph" and ending == "left_running":
        lacking("a CUDA graph cannot end with work on another stream")
    width, links = size_for(subject.backend)
    side, args = torch.cuda.Stream(subject.device), operands(width, subject.device)

    def left_running(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return chain(x, weight, links).sum()

    def joined(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        result = left_running(x, weight)
        torch.cuda.current_stream().wait_stream(side)
        return result

    def check(timed: Timer) -> str:
        return check_ratio(partial(timed, 1), partial(fetch_time, joined, *args), probes.SAME_TIME, "a fetch")

    subject.report(subject.timing(check, [joined if ending == "joined" else left_running], args, timer=timer))


def test_an_autotuned_triton_kernel(subject: Subject, timer: str) -> None:
    _require_triton(subject)
    from .triton_kernel import untuned_negate

    negate = untuned_negate()
    with subject.case(timer=timer) as accelbench:
        accelbench.using(reference=torch.neg)(negate, torch.randn(2**20 + 1))

    def repeated(x: torch.Tensor) -> torch.Tensor:  # Its size is new, so the case has to sit out another tuning.
        for _ in range(64):
            x = negate(x)
        return x.sum()

    subject.report(probes.against_a_fetch(subject, repeated, torch.randn(2**26, device=subject.device), timer=timer))


class _Kernel(NamedTuple):
    fn: Callable[[torch.Tensor], torch.Tensor]
    shape: tuple[int, ...]

    def operand(self, device: torch.device) -> torch.Tensor:
        return torch.randn(self.shape, dtype=torch.float16, device=device)

    def do_bench(self, device: torch.device) -> float:
        from triton.testing import do_bench

        return float(do_bench(partial(self.fn, self.operand(device)), return_mode="median")) / 1e3


def _square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@cache
def _kernels(device: torch.device) -> dict[int, tuple[_Kernel, float]]:
    """Return a kernel of about each length, with what `do_bench` reads for it.

    All are read before the profiler first runs: it leaves launches slower, which would count against `do_bench`.
    """
    an_element = _Kernel(torch.neg, (2**27,)).do_bench(device) / 2**27
    a_product = _Kernel(_square, (4096, 4096)).do_bench(device)
    found = {}
    for microseconds in _MICROSECONDS:
        seconds = microseconds / 1e6
        if microseconds < 1000:
            kernel = _Kernel(torch.neg, (1024 * max(1, round(seconds / an_element / 1024)),))
        else:  # An elementwise kernel of this length would need gigabytes.
            kernel = _Kernel(_square, (128 * max(1, round(32 * (seconds / a_product) ** (1 / 3))),) * 2)
        found[microseconds] = kernel, kernel.do_bench(device)
    return found


@pytest.mark.parametrize("microseconds", _MICROSECONDS, ids="{}us".format)
def test_events_agree_with_the_profiler(subject: Subject, microseconds: int) -> None:
    """Within 3%, beside what the events themselves add. Below 20 us, it is enough to be closer than `do_bench`."""
    _require_triton(subject)
    with subject.alone():
        kernel, do_bench = _kernels(subject.device)[microseconds]
    x = kernel.operand(subject.device)

    def check(timed: Timer, empty: Timer) -> str:
        profiled = kernel_time(partial(kernel.fn, x), subject.device)
        if not (seconds := profiled()):
            inconclusive("the profiler lost the kernel's launches")
        theirs = do_bench / seconds
        margin = _AIM if microseconds >= _AIM_FROM else max(_AIM, abs(theirs - 1))
        added = empty(50)
        band = 1 - margin, 1 + max(margin, _AIM + added / seconds)
        figure = check_ratio(partial(timed, 10), profiled, band, "the profiler's time", exact=True)
        return f"{figure}; an empty call reads {format_time(added)}, and do_bench {theirs:.3g} x"

    subject.report(subject.timing(check, [kernel.fn, lambda x: x], [x], precision="fp16", timer="events"))
