"""One run of one test, by a pair of processes or by one side alone."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from ..workers.assignments import HOST
from ..workers.leases import Lease
from .controller import SideController, SideExited
from .entry import Observation
from .evidence import Evidence, SideResult
from .inputs import other_settings
from .protocol import HEAD, Profile, Profiled, RunGated
from .reported import with_readings
from .sampler import Sampled, shuffled, take_slices


def visit(
    sides: Sequence[SideController],
    evidence: Evidence,
    following: Evidence | None,
    lease: Lease,
    share: float,
    overhead: float,
) -> dict[str, SideResult]:
    """Run a test, and time in slices what can be compared.

    `share` is how long the time limit allows for that, and `overhead` is the test's part in starting the processes.
    """
    test, known, begun = evidence.test, evidence.known(), time.monotonic()
    request = partial(RunGated, test.nodeid, following.test.nodeid if following else None, evidence.as_written)
    with lease.shared(test.assignment.used):
        for side in shuffled(sides):
            side.begin(request(known.get(side.name, {})), partial(lease.alone, test.assignment.timed))
            # One that runs as it is written is timed on the way. So are the kernels that an autotuner picks from.
            if evidence.as_written or HOST not in test.assignment.timed:
                side.arrive()
        for side in sides:
            side.arrive()
        info = [side.info for side in sides]
        keys = [key for key in info[-1] if evidence.wants(key) and key in info[0]]
        keys = [key for key in keys if not other_settings(info[0][key], info[-1][key])]
        sampled: list[dict[str, Sampled]] = [{} for _ in sides]
        profiles: list[dict[str, Profiled]] = [{} for _ in sides]
        if keys and (len(sides) == 2 or evidence.sequential) and not evidence.is_cold(info):
            with suppress(SideExited), lease.alone(test.assignment.timed):
                overhead += time.monotonic() - begun
                sampled = take_slices(
                    sides, {key: evidence.effort(key, share / len(keys), overhead / len(keys)) for key in keys}
                )
                profiles = _profiles(sides, [key for key in keys if evidence.wants_profile(key)], sampled[0])
        first, results = evidence.result is None, {}
        for at, side in enumerate(sides):
            seen = {
                key: Observation(each, sampled[at].get(key), profiles[at].get(key)) for key, each in info[at].items()
            }
            result = side.finish(sample_the_rest=first and side.name == HEAD and not evidence.is_cold(info))
            seen = with_readings(seen, result)
            results[side.name] = SideResult(result, seen, side.escaped, took_shortcut=side.is_fork or bool(known))
    return results


def _profiles(
    sides: Sequence[SideController], keys: Sequence[str], sampled: Mapping[str, Sampled]
) -> list[dict[str, Profiled]]:
    return [
        {key: side.ask(Profile(key, sampled[key].median, side.name == HEAD), Profiled) for key in keys}
        for side in sides
    ]
