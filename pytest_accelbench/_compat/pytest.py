"""Every private name of pytest that the plugin uses, and what differs between its versions.

tests/test_private_names.py watches the names.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

import pytest
from _pytest.junitxml import LogXML, xml_key
from _pytest.runner import runtestprotocol
from _pytest.terminal import TerminalReporter as TerminalReporter  # Public from pytest 8.4.

#: The type of an ini key that takes text or a number.
SCALAR_INI: Any = str | int | float if pytest.version_tuple[:2] >= (9, 2) else "string"


def _is_ours(definition: pytest.FixtureDef[Any]) -> bool:
    return getattr(definition.func, "__module__", None) == "pytest_accelbench.fixtures"


def is_defined(session: pytest.Session, name: str) -> bool:
    """Tell whether some plugin already has a fixture of that name."""
    return bool(session._fixturemanager.getfixturedefs(name, session))


def is_our_fixture(node: pytest.Item, name: str) -> bool:
    """Tell whether a test beside `node` that asks for this name would get our fixture."""
    definitions = node.session._fixturemanager.getfixturedefs(name, node)
    return bool(definitions and _is_ours(definitions[-1]))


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
    values_for: Callable[[Mapping[str, object], Sequence[pytest.Mark]], Mapping[str, object]],
) -> None:
    """Parametrize a fixture after everyone else, by their parameters and marks, and put its id before theirs.

    `values_for` returns values by id. An empty id adds nothing, which pytest itself can do only from 8.4.
    """
    calls = []
    for earlier in [[call] for call in metafunc._calls] or [[]]:
        metafunc._calls = earlier
        values = values_for(earlier[0].params, earlier[0].marks) if earlier else values_for({}, ())
        if not earlier and list(values) == [""]:
            return  # The test stays unparametrized, or it would be named `test[]`.
        theirs = earlier[0]._idlist if earlier else []
        metafunc.parametrize(name, list(values.values()), ids=[id_ or "-" for id_ in values], indirect=True)
        for call, id_ in zip(metafunc._calls, values, strict=True):
            ours = call._idlist[len(theirs) :] if id_ else []
            calls.append(dataclasses.replace(call, _idlist=[*ours, *theirs]))
    metafunc._calls = calls


def serial_id(nodeid: str, name: str) -> str:
    """Return a test's id as a serial run has it. Under --dist=loadgroup, older xdists add `@group`."""
    before, found, after = nodeid.rpartition(f"::{name}")
    return before + found if found and after.startswith("@") else nodeid


def tear_down_fixtures(session: pytest.Session) -> None:
    session._setupstate.teardown_exact(None)


def run_without_logging(item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    return runtestprotocol(item, log=False, nextitem=nextitem)


def redirect(reporter: TerminalReporter, sink: TextIO) -> TextIO:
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
