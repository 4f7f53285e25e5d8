"""Every private name of pytest that the plugin uses. tests/test_private_names.py watches them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

import pytest
from _pytest.junitxml import LogXML, xml_key
from _pytest.runner import runtestprotocol


def _is_ours(definition: pytest.FixtureDef[Any]) -> bool:
    return getattr(definition.func, "__module__", None) == "pytest_accelbench.fixtures"


def is_defined(session: pytest.Session, name: str) -> bool:
    """Tell whether some plugin already has a fixture of that name."""
    return bool(session._fixturemanager.getfixturedefs(name, session))


def _definitions(owner: pytest.Metafunc | pytest.Item) -> Mapping[str, Sequence[pytest.FixtureDef[Any]]]:
    if isinstance(owner, pytest.Metafunc):
        return owner._arg2fixturedefs
    return owner._fixtureinfo.name2fixturedefs if isinstance(owner, pytest.Function) else {}


def uses_our(owner: pytest.Metafunc | pytest.Item, name: str) -> bool:
    """Tell whether a test gets our fixture of that name: directly, or through an override that asks for it."""
    if name not in getattr(owner, "fixturenames", ()):
        return False
    for definition in reversed(_definitions(owner).get(name, ())):
        if _is_ours(definition):
            return True
        if name not in definition.argnames:
            break
    return False


def is_given_directly(metafunc: pytest.Metafunc, name: str) -> bool:
    """Tell whether a parameter of that name reaches the test as it is, not through a fixture of the user's."""
    last = _definitions(metafunc)[name][-1]
    return _is_ours(last) or last.func.__name__ == "get_direct_param_fixture_func"


def parametrize_in_front(
    metafunc: pytest.Metafunc,
    name: str,
    values_for: Callable[[Mapping[str, object], Sequence[pytest.Mark]], Sequence[Any]],
) -> None:
    """Parametrize a fixture after everyone else, by their parameters and marks, and put its id before theirs."""
    calls = []
    for earlier in [[call] for call in metafunc._calls] or [[]]:
        metafunc._calls = earlier
        known = len(earlier[0]._idlist) if earlier else 0
        values = values_for(earlier[0].params, earlier[0].marks) if earlier else values_for({}, ())
        metafunc.parametrize(name, values, indirect=True)
        for call in metafunc._calls:
            calls.append(dataclasses.replace(call, _idlist=[*call._idlist[known:], *call._idlist[:known]]))
    metafunc._calls = calls


def tear_down_fixtures(session: pytest.Session) -> None:
    session._setupstate.teardown_exact(None)


def run_without_logging(item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    return runtestprotocol(item, log=False, nextitem=nextitem)


def redirect(reporter: pytest.TerminalReporter, sink: TextIO) -> TextIO:
    """Send the terminal's output to `sink`, and return where it went before."""
    before, reporter._tw._file = reporter._tw._file, sink
    return before


def stop_writing_files(config: pytest.Config) -> None:
    """Leave JUnit and the cache of failures to the process that reports."""
    for name, plugin in config.pluginmanager.list_name_plugin():
        if name in ("lfplugin", "nfplugin", "stepwiseplugin") or isinstance(plugin, LogXML):
            config.pluginmanager.unregister(plugin)
    if xml_key in config.stash:
        del config.stash[xml_key]
