"""Find work that a call leaves to other streams, where events on the current one do not see it."""

import math
from collections.abc import Callable
from time import perf_counter

import torch

from ..work import Work

# A wait may be this much longer than expected, in seconds and as a factor, with no other stream at work.
_SLACK, _SPREAD = 30e-6, 1.25
# A busy host can lengthen any one wait.
_TRIES = 3


def escapes(work: Work, held_time: float = math.inf, flush: Callable[[], object] = int) -> bool:
    """Tell whether another stream works on after the current one, or did work that `held_time` left out.

    A stream that does not wait for the current one gets ahead while that is held, so the call seems shorter.
    """
    stream = torch.cuda.current_stream()
    for _ in range(_TRIES):
        if work.prepare:
            work.prepare()
        flush()
        torch.cuda.synchronize()
        work.run()
        current, others, idle = map(_seconds, (stream.synchronize, torch.cuda.synchronize, torch.cuda.synchronize))
        ends_late = work.on_any_rank(others - idle > _SLACK)
        # Every rank but the last to arrive waits for the others too.
        starts_early = not work.on_any_rank(current - idle <= _SPREAD * held_time + _SLACK)
        if not (ends_late or starts_early):
            return False
    return True


def _seconds(wait: Callable[[], object]) -> float:
    began = perf_counter()
    wait()
    return perf_counter() - began
