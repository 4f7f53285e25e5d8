"""What the plugin prints while a run goes on."""

import sys
from contextlib import nullcontext

import pytest

from .role import Role, role_of


def say(config: pytest.Config, line: str) -> None:
    """Print a line now, even in the middle of a test or from an xdist worker."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        if reporter and role_of(config) is not Role.XDIST_WORKER:
            reporter.write_line(line)
            reporter.flush()
        else:
            print(line, file=sys.stderr, flush=True)
