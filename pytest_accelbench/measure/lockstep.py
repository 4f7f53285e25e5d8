"""Work that several ranks do together."""

import dataclasses
from collections.abc import Callable

from ..backends.base import Backend
from ..backends.work import Work
from ..state.placing import listed_tensors

__tracebackhide__ = True


def in_lockstep(work: Work, backend: Backend, slowest: Callable[[float], float], *, any_prepares: bool) -> Work:
    """A call then includes its collectives. If any rank has something to restore, all meet before each call."""
    prepare = work.prepare

    def run() -> object:
        results = work.run()
        for tensor in listed_tensors(results):
            backend.sharding.settle(tensor)
        return results

    def prepare_together() -> None:
        backend.wait(prepare and prepare())
        slowest(0.0)

    if not (prepare or any_prepares):
        return dataclasses.replace(work, run=run, agree=slowest)
    reason = "its ranks meet on the host before each call"
    return dataclasses.replace(work, run=run, prepare=prepare_together, unreplayable=reason, agree=slowest)
