"""The suite's fixture and hooks: wiring only. Nothing here imports torch before the plugin has looked for it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .._compat import pytest_benchmark
from .._compat.versions import torch_problem
from ..errors import BadValue
from ..options import options_of
from ..workers.role import Role, role_of
from .table import Table

if TYPE_CHECKING:
    from ..backends.base import Backend
    from .subject import Subject

_HERE = Path(__file__).parent


@pytest.fixture
def subject(device: object, benchmark: Any, request: pytest.FixtureRequest) -> Iterator[Subject]:
    import torch

    from .subject import Subject

    dtype = torch.get_default_dtype()  # A project's conftest may have changed it, or turned gradients off.
    torch.set_default_dtype(torch.float32)
    with torch.enable_grad():
        yield Subject(benchmark, request)
    torch.set_default_dtype(dtype)


def _backend(config: pytest.Config) -> Backend | None:
    """Return the device to check. The plugin refuses a run that has none."""
    if torch_problem():
        return None
    from ..collection.devices import devices_of

    try:
        return devices_of(config).selected[0].backend
    except BadValue:
        return None


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    if collection_path.name == "test_cuda.py" and not ((backend := _backend(config)) and backend.device_type == "cuda"):
        return True
    return None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "timer" in metafunc.fixturenames:
        backend = _backend(metafunc.config)
        metafunc.parametrize("timer", backend.timers if backend else ["wall"])


def _refusal(config: pytest.Config) -> str | None:
    options = options_of(config)
    if len(options.devices) > 1:
        return "checks one device at a time. Give --accel one name."
    if role_of(config) is Role.XDIST_WORKER:
        return "needs the machine to itself. Pass -n 0."
    if options.gate:
        return "runs a gate of its own. Leave out --accel-gate."
    if not pytest_benchmark.is_loaded(config):
        return "needs pytest-benchmark, which is not loaded. Leave out -p no:benchmark."
    if not pytest_benchmark.enabled(config):
        return "has to time its calls. Pass --benchmark-enable."
    return None


@pytest.hookimpl(tryfirst=True)  # Before -k and -m deselect any.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    checks = [item for item in items if item.path.parent == _HERE]
    if checks and (refusal := _refusal(config)):
        raise pytest.UsageError(f"The conformance suite {refusal}")
    if checks and role_of(config).reports:
        config.pluginmanager.register(Table(checks), "accelbench-conformance")
