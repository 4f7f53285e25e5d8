"""The checks that `accelbench doctor` makes too. Each returns its figure, or ends as `outcomes` says."""

from collections.abc import Callable
from functools import partial

import torch

from .._util.units import format_bytes
from ..backends.work import Timer
from .outcomes import fail, first_line, lacking
from .ratios import check_ratio
from .subject import Subject
from .workload import fetch_time, operands, size_for, summed_chain

__tracebackhide__ = True

#: A fetch costs a little more than the work, and where the operands lie in memory moves a time by some percent.
SAME_TIME = (0.8, 1.25)
_MIB = 2**20


def against_a_fetch(
    subject: Subject, fn: Callable[..., torch.Tensor], *args: torch.Tensor, timer: str | None, mode: str = "fwd"
) -> str:
    def check(timed: Timer) -> str:
        return check_ratio(partial(timed, 1), partial(fetch_time, fn, *args, mode=mode), SAME_TIME, "a fetch")

    return subject.timing(check, [fn], args, mode=mode, timer=timer)


def time(subject: Subject, timer: str | None = None, mode: str = "fwd") -> str:
    if mode == "bwd" and subject.backend.lazy:
        lacking("on a lazy device, a fetch of the gradients runs forward too")
    width, links = size_for(subject.backend)
    fn = summed_chain(2 * links if mode == "fwd" else links)  # Backward is twice the work of forward.
    return against_a_fetch(subject, fn, *operands(width, subject.device), timer=timer, mode=mode)


def peak_memory(subject: Subject) -> str:
    """The larger case is first, so that a peak which is never reset shows in the second."""

    def peak(what: str, fn: Callable[..., torch.Tensor], *args: torch.Tensor, output: int, temporary: int = 0) -> str:
        with subject.case() as accelbench:
            found = accelbench(fn, *args).peak_memory
        if found is None:
            lacking("it has no memory statistics")
        least = output if subject.backend.lazy else output + temporary  # A compiler may fuse a temporary away.
        if not least <= found <= output + temporary + _MIB:  # An allocator rounds up.
            fail(f"{format_bytes(found)} for {what}; it should be {format_bytes(output + temporary)}")
        return f"{format_bytes(found)} for {what}"

    tall, wide = torch.ones(2048, 4), torch.ones(4, 2048)
    freed = peak("a 16 MiB temporary", lambda a, b: (a @ b) @ a, tall, wide, output=tall.nbytes, temporary=16 * _MIB)
    kept = peak("a 2 MiB result", torch.neg, torch.ones(_MIB // 2), output=2 * _MIB)
    reused = peak("a chain of 2 MiB steps", _steps, torch.ones(_MIB // 2), output=2 * _MIB, temporary=2 * _MIB)
    return f"{freed}, {kept}, {reused}"


def _steps(x: torch.Tensor) -> torch.Tensor:
    """Each step frees the one before, so a figure that counts no frees reads four times too much."""
    for _ in range(8):
        x = x.sin()
    return x


def transfers(subject: Subject) -> str:
    on_host = torch.randn(1024)

    def round_trip(x: torch.Tensor) -> object:
        total = x + on_host.to(x.device)
        return total[:256].cpu(), total.sum().item()

    with subject.case() as accelbench:
        counts = accelbench(round_trip, torch.ones(1024)).counts
    found = counts.bytes_to_device, counts.bytes_to_host
    if None in found:
        lacking("it does not count transfers")
    expected = (0, 0) if subject.device.type == "cpu" else (4 * 1024, 4 * 256 + 4)
    figure = f"{found[0]} B to the device, {found[1]} B to the host"
    if found != expected:
        fail(f"{figure}; it should be {expected[0]} and {expected[1]}")
    return figure


#: Each call's function, mode and shapes, and its FLOPs: two for each multiplication.
COUNTED: dict[str, tuple[Callable[..., torch.Tensor], str, list[tuple[int, ...]], int]] = {
    "matmul": (torch.matmul, "fwd", [(32, 64), (64, 16)], 2 * 32 * 64 * 16),
    "matmul_bwd": (torch.matmul, "bwd", [(32, 64), (64, 16)], 2 * (2 * 32 * 64 * 16)),
    "convolution": (torch.conv2d, "fwd", [(2, 3, 10, 10), (4, 3, 3, 3)], 2 * (2 * 4 * 8 * 8) * (3 * 3 * 3)),
    "attention": (
        torch.nn.functional.scaled_dot_product_attention,
        "fwd",
        [(1, 2, 32, 16)] * 3,
        2 * (2 * 2 * 32 * 32 * 16),
    ),
}


def flops(subject: Subject, call: str = "matmul") -> str:
    fn, mode, shapes, expected = COUNTED[call]
    try:
        with subject.case(mode) as accelbench:
            found = accelbench(fn, *(torch.randn(shape) for shape in shapes)).flops
    except NotImplementedError as error:
        lacking(first_line(error))
    if found is None:
        lacking("it runs an operator that has no formula")
    if found != expected:
        fail(f"{found:,} FLOPs; it should be {expected:,}")
    return f"{found:,} FLOPs"
