"""Count the collectives that one run of a program makes, from the text of its optimised HLO."""

import re
from collections import Counter
from functools import cache

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPCODE = re.compile(r"[\])}] ([a-z][\w-]*)\(")
_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast)(?:-start)?"
)
_CALLED = re.compile(r"\b(body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|[%\w.-]+)")
_TURNS = re.compile(r"known_trip_count\W+n\W+(\d+)")


class _Uncountable(Exception):
    """How often a collective runs depends on the data."""


def collectives_in(hlo: str) -> Counter[str] | None:
    """Return them by kind, with each turn of a loop. `None` if one is in a branch, or in a loop of unknown length."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}

    @cache
    def in_computation(name: str) -> Counter[str]:
        total: Counter[str] = Counter()
        for line in bodies[name].splitlines():
            opcode = match[1] if (match := _OPCODE.search(line)) else ""
            if kind := _COLLECTIVE.fullmatch(opcode):
                total[kind[1].replace("collective-broadcast", "broadcast").replace("-", "_")] += 1
            elif not opcode.endswith(("-update", "-done")):  # These name what their `-start` has called already.
                for role, names in _CALLED.findall(line):
                    for called in re.findall(r"[\w.-]+", names):
                        for each, count in in_computation(called).items():
                            total[each] += count * _runs(opcode, role, line)
        return total

    try:
        (entry,) = (name for is_entry, name, _ in found if is_entry)
        return +in_computation(entry)
    except (_Uncountable, KeyError, ValueError):  # The last two are for a form that we do not know.
        return None


def _runs(opcode: str, role: str, line: str) -> int:
    """Return how often an instruction runs a computation that it names."""
    if opcode == "while" and (turns := _TURNS.search(line)):
        return int(turns[1]) + (role == "condition")
    if opcode in ("while", "conditional"):
        raise _Uncountable
    return 1
