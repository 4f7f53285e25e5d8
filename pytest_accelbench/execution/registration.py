"""Once the tests are known: register the plugins that run them here, in children, on ranks or in the gate."""

from collections.abc import Callable, Mapping

import pytest

from ..collection.markers import threshold_of
from ..options import options_of
from ..report.collector import collect_results
from ..workers import torchrun
from ..workers.assignments import Seat, plain_seat, under_torchrun


def dispatch(session: pytest.Session, environment: Mapping[str, str], *, has_cases: bool) -> None:
    config, options = session.config, options_of(session.config)
    seat_of: Callable[[pytest.Item], Seat] = lambda _: plain_seat(isolate=options.isolate)  # noqa: E731
    indices: Mapping[str, int] = {}
    joined = False
    if has_cases:
        from .runner import runner_of  # It imports torch.

        runner = runner_of(config)
        runner.arrange(session.items)
        seat_of, indices = runner.seating.seat_of, runner.seating.indices
        if joined := under_torchrun() and any(map(runner.seating.runs_on_ranks, session.items)):
            if options.gate or options.isolate or hasattr(config, "workerinput"):
                raise pytest.UsageError("Under torchrun, leave out -n, --accel-gate and --accel-isolate.")
            torchrun.join(config, runner.ranks, runner.seating.runs_on_ranks, options.timeout)
    if not joined:
        torchrun.release_output(config)
    if config.pluginmanager.has_plugin("accelbench-child"):
        return
    if options.gate or not all(seat_of(item).here for item in session.items):
        from ..workers.controller import Delegator
        from ..workers.group import Launch

        collect_results(config)
        launch = Launch.like(config, environment, options._asdict(), indices)
        config.pluginmanager.register(Delegator(config, launch, seat_of), "accelbench-delegator")
    if options.gate:
        from ..gate.plugin import Gate

        thresholds = {item.nodeid: threshold_of(item) or options.gate_threshold for item in session.items}
        config.pluginmanager.register(Gate(config, launch, seat_of, thresholds), "accelbench-gate")
