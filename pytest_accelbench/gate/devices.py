"""Run pass after pass, on each of the devices among which the tests are shared."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from ..workers.group import Launch
from ..workers.leases import Lease
from .checkout.provenance import Provenance
from .evidence import Evidence
from .passes import Passes
from .pool import Pairs
from .progress import Progress
from .protocol import HEAD, Devices, SideCollected
from .suite import Suite

_CLEAN_UP_TIME = 10.0


def run_passes(
    tests: Sequence[Evidence], launches: Mapping[str, Launch], provenance: Provenance, lease: Lease, progress: Progress
) -> dict[str, SideCollected]:
    """Collect evidence until no test is due, and return what each side collected."""
    suite = Suite(tests, launches[HEAD].options.gate_time, progress, provenance.stop_watching)
    lanes: dict[Devices, Passes] = {}
    with progress.showing(tests), ExitStack() as stack:
        for devices in dict.fromkeys(each.test.devices for each in tests):
            own = {name: _on(launch, devices) for name, launch in launches.items()}
            own_lease = lease.for_a_thread() if devices else lease
            pairs = Pairs(own, provenance, own_lease, suite.note)
            stack.callback(pairs.kill)
            share = [each for each in tests if each.test.devices == devices]
            lanes[devices] = Passes(share, suite, pairs, provenance, own_lease, covers=bool(own[HEAD].coverage_file))
        while any(map(suite.is_due, tests)):
            if () in lanes:  # A test that has no device of its own may use any.
                lanes[()].one_pass()
            _at_once([passes for devices, passes in lanes.items() if devices], suite)
            suite.end_of_pass()
        for passes in lanes.values():
            passes.pairs.close()
    return {name: found for passes in lanes.values() for name, found in passes.pairs.collected.items()}


def _on(launch: Launch, devices: Devices) -> Launch:
    return dataclasses.replace(launch, indices={**launch.indices, **dict(devices)})


def _at_once(lanes: Sequence[Passes], suite: Suite) -> None:
    errors: list[BaseException] = []

    def interrupt() -> None:
        suite.interrupted = True
        for passes in lanes:
            passes.pairs.interrupt()

    def run(passes: Passes) -> None:
        try:
            passes.one_pass()
        except BaseException as error:
            errors.append(error)
            interrupt()

    # Daemons, since one that is waiting for another run's lease cannot be told to stop.
    threads = [threading.Thread(target=run, args=[passes], daemon=True) for passes in lanes]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException:
        interrupt()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(_CLEAN_UP_TIME)
        raise
    if errors:
        raise errors[0]
