"""Once the tests are known: register the plugins that run them here, in children, on ranks or in the gate."""

from collections.abc import Callable, Mapping

import pytest

from ..collection.markers import threshold_of
from ..options import options_of
from ..report.collector import collect_results
from ..workers import torchrun
from ..workers.assignments import Assignment, plain_assignment, under_torchrun


def register_plugins(session: pytest.Session, environment: Mapping[str, str], *, has_cases: bool) -> None:
    config, options = session.config, options_of(session.config)
    assignment_of: Callable[[pytest.Item], Assignment] = lambda _: plain_assignment(isolate=options.isolate)  # noqa: E731
    indices: Mapping[str, int] = {}
    joined = False
    if has_cases:
        from .runner import runner_of  # It imports torch.

        runner = runner_of(config)
        runner.arrange(session.items)
        assignment_of, indices = runner.scheduler.assignment_of, runner.scheduler.indices
        if joined := under_torchrun() and any(map(runner.scheduler.runs_on_ranks, session.items)):
            if options.gate or options.isolate or hasattr(config, "workerinput"):
                raise pytest.UsageError("Under torchrun, leave out -n, --accel-gate and --accel-isolate.")
            torchrun.join(config, runner.ranks, runner.scheduler.runs_on_ranks, options.timeout)
    if not joined:
        torchrun.release_output(config)
    if config.pluginmanager.has_plugin("accelbench-child"):
        return
    if options.gate or not all(assignment_of(item).here for item in session.items):
        from ..workers.controller import Controller
        from ..workers.group import Launch

        collect_results(config)
        launch = Launch.like(config, environment, options._asdict(), indices)
        config.pluginmanager.register(Controller(config, launch, assignment_of), "accelbench-delegator")
    if options.gate:
        from ..gate.plugin import Gate

        thresholds = {item.nodeid: threshold_of(item) or options.gate_threshold for item in session.items}
        config.pluginmanager.register(Gate(config, launch, assignment_of, thresholds), "accelbench-gate")
