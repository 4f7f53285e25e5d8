"""What Dynamo compiled, where it broke a graph and where it gave up."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import iscode
from pathlib import Path
from typing import Any

from .._compat.dynamo import (
    GROUPS,
    broke_since_reset,
    compiled_calls_seen,
    compiled_code_of,
    dynamo_compilations,
    dynamo_counters,
    has_compiled,
    import_dynamo,
    recompile_reason,
)
from ..backends.counters import Counters, Kind, Meter, of_kind

_LIMIT = re.compile(r"(recompile|cache_size)[ _]limit")
_NOTHING: Counter[str] = Counter()


class DynamoMeter(Meter):
    def __init__(self) -> None:
        # Clearing Dynamo's counters replaces its groups, so the earlier ones are kept and added in.
        self._groups: dict[int, tuple[str, Counter[str]]] = {}
        self._records = {id(record): record for record in dynamo_compilations()}
        self._events = Counters()

    def compiles(self) -> int:
        # `frames` does not move under `fullgraph`, and `unique_graphs` not for a function that is given up on.
        counters = dynamo_counters()
        return counters.get("frames", _NOTHING)["total"] + counters.get("stats", _NOTHING)["unique_graphs"]

    def read(self) -> Counters:
        for name in GROUPS:
            if (group := dynamo_counters().get(name)) is not None:
                self._groups[id(group)] = name, group
        for record in dynamo_compilations():
            if id(record) not in self._records:
                self._records[id(record)] = record
                self._note(record)
        counters = self._events.copy()
        for name, group in self._groups.values():
            if name == "stats":
                counters["compile", "dynamo"] += group["unique_graphs"]
                continue
            for reason, count in group.items():
                if _LIMIT.search(reason):
                    counters["gave_up", "it reached its recompile limit"] += count
                else:
                    counters["graph_break", _headline(reason)] += count
        return counters

    def _note(self, record: Any) -> None:
        if record.fail_type and "BackendCompilerFailed" in record.fail_type:
            self._events["gave_up", f"its backend failed ({' '.join(record.fail_reason.split())[:200]})"] += 1
        if record.co_name and record.co_filename:
            call = f"{record.co_name} ({Path(record.co_filename).name}:{record.co_firstlineno})"
            if reason := recompile_reason(record):
                cause = re.sub(r"^\S+/\d+: ", "", _headline(reason))
                self._events["note", f"Dynamo recompiled {call}: {cause}"] += 1
            else:
                self._events["note", f"Dynamo compiled {call}"] += 1


class EntryMeter(Meter):
    """Which compiled functions are called, and what compiling each has shown.

    Dynamo counts a break only as it compiles, so without this, code that was compiled earlier would seem to have none.
    """

    def __init__(self) -> None:
        self._dynamo = DynamoMeter()
        self._counters = Counters()
        self._latest = ""
        self._charged = self._trouble()
        # A fixture may have compiled something already.
        self._counters["broken", ""] = int(broke_since_reset())
        self._resets = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        import_dynamo()
        with compiled_calls_seen(self._entered):
            yield

    def read(self) -> Counters:
        self._charge()
        return self._counters.copy()

    def _entered(self, function: object, backend: str) -> None:
        self._charge()
        code = compiled_code_of(function)
        name = f"{code.co_name} ({Path(code.co_filename).name}:{code.co_firstlineno})" if iscode(code) else repr(code)
        if not has_compiled():  # Dynamo has been reset, so what is known of its earlier code does not apply.
            self._resets += 1
        self._latest = f"{self._resets or ''}:{name}"
        self._counters["entered", self._latest] += 1

    def _trouble(self) -> tuple[int, int]:
        seen = self._dynamo.read()
        return of_kind(seen, "graph_break").total(), of_kind(seen, "gave_up").total()

    def _charge(self) -> None:
        """Put what has been counted since the last look down to the function that was called last."""
        now = self._trouble()
        self._counters["broken", self._latest] += now[0] - self._charged[0]
        self._counters["abandoned", self._latest] += now[1] - self._charged[1]
        self._charged = now


def ran_with_earlier(start: Counters, span: Counters, kind: Kind) -> list[str]:
    """Name the compiled functions that ran in a span, and were "broken" or "abandoned" before its start."""
    entered = (key.partition(":") for key in of_kind(span, "entered"))
    return [name for resets, _, name in entered if start[kind, f"{resets}:{name}"] or (start[kind, ""] and not resets)]


def _headline(text: str) -> str:
    return text.strip().partition("\n")[0]
