"""The hooks: wiring only. A run that uses none of the plugin gets no further than this file."""

import os
from collections.abc import Generator
from importlib.util import find_spec
from types import ModuleType

import pytest

from . import fixtures, hookspecs, options
from ._compat import pytest as pytest_compat
from .options import options_of

_MARKERS = {
    "fwd": ": measure the forward pass.",
    "bwd": ": measure the backward pass alone.",
    "fwd_bwd": ": measure forward and backward together.",
    "accel": "(device=, mode=, precision=, compile=, grad=, donated_buffer=, deterministic=, timer=, threshold=): "
    "a test's axes and settings.",
    "spmd": "(**axes): run sharded, on a mesh with these axis names and sizes.",
    "accel_budget": "(time=, compile_time=, peak_memory=, flops=, **counts): upper limits on the measurement.",
}
_ENVIRONMENT = pytest.StashKey[dict[str, str]]()
_BENCHMARKS_ONLY = pytest.StashKey[bool]()
_HAS_CASES = pytest.StashKey[bool]()
_SELECTED_CASES = pytest.StashKey[bool]()


def _require_torch() -> None:
    if not find_spec("torch"):
        raise pytest.UsageError("accelbench's fixtures, markers and --accel need PyTorch: pip install torch")


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if options_of(config).gate and hasattr(config.option, "numprocesses"):
        config.option.numprocesses = 0  # The gate starts its own processes, and times one pair at a time.
    return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    if not options_of(config).devices:
        return None
    _require_torch()
    from .collection.devices import devices_of

    return devices_of(config).most_devices()


def pytest_configure(config: pytest.Config) -> None:
    for name, text in _MARKERS.items():
        config.addinivalue_line("markers", name + text)
    config.stash[_ENVIRONMENT] = dict(os.environ)
    under_xdist = config.getoption("dist", "no") != "no" or hasattr(config, "workerinput")
    under_xdist |= config.pluginmanager.has_plugin("accelbench-child") and "PYTEST_XDIST_WORKER" in os.environ
    disabled = config.getoption("benchmark_disable", False) and not config.getoption("benchmark_enable")
    if under_xdist and config.getoption("benchmark_only", False) and not disabled:
        # pytest-benchmark is about to refuse the run. Whether it should is known only after collection.
        config.option.benchmark_only, config.stash[_BENCHMARKS_ONLY] = False, True


@pytest.hookimpl(wrapper=True)
def pytest_sessionstart(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    if _BENCHMARKS_ONLY in config.stash:
        from ._compat import pytest_benchmark

        pytest_benchmark.require_benchmarks_only(config)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0":
        from .workers.torchrun import hold_output

        hold_output(config)
    chosen, is_controller = options_of(config), config.pluginmanager.has_plugin("dsession")
    if chosen.report or chosen.table or is_controller:  # xdist's controller collects nothing, so it cannot know.
        from .report.collector import collect_results

        if collector := collect_results(config):
            collector.present(chosen.report, table=chosen.table)
    if chosen.devices and not is_controller:
        _require_torch()
        from .collection.devices import devices_of

        devices_of(config).prepare_early()
    result = yield
    # Between two plugins' fixtures of one name, load order would decide. Ours yield.
    offered = ModuleType("accelbench-fixtures")
    for name in ("_accel_case", *options.FIXTURES):
        if not pytest_compat.is_defined(session, name):
            setattr(offered, name, getattr(fixtures, name))
    config.pluginmanager.register(offered)
    return result


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, object, object]:
    result = yield
    if any(pytest_compat.uses_our(metafunc, name) for name in options.FIXTURES):
        metafunc.config.stash[_HAS_CASES] = True
        if find_spec("torch"):  # Otherwise the run is refused after collection, once.
            from .collection.cases import cases_of

            cases_of(metafunc.config).generate(metafunc)
    return result


def _is_ours(item: pytest.Item) -> bool:
    if "_accel_case" in getattr(item, "fixturenames", ()):
        return True
    # A gate threshold alone does not make a case: a plain `benchmark` test may have one, and no torch.
    return any(mark.name in _MARKERS and list(mark.kwargs) != ["threshold"] for mark in item.iter_markers())


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, object, object]:
    ours = {item: None for item in items if _is_ours(item)}
    if ours or options_of(config).devices or _HAS_CASES in config.stash:
        _require_torch()
        from .collection.cases import cases_of

        cases_of(config).assign(list(ours))
    result = yield
    config.stash[_SELECTED_CASES] = any(item in ours for item in items)
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Runs once every plugin has selected and ordered the tests, or collection has been refused."""
    config, chosen = session.config, options_of(session.config)
    if config.option.collectonly or _SELECTED_CASES not in config.stash:
        return
    if hasattr(config, "workerinput") and (config.stash[_SELECTED_CASES] or _BENCHMARKS_ONLY in config.stash):
        from .workers.xdist import check_benchmarks

        check_benchmarks(config, session.items, only=_BENCHMARKS_ONLY in config.stash)
    if config.stash[_SELECTED_CASES] or chosen.isolate or chosen.gate or "TORCHELASTIC_RUN_ID" in os.environ:
        from .execution.registration import register_plugins

        register_plugins(session, config.stash[_ENVIRONMENT], has_cases=config.stash[_SELECTED_CASES])
