"""What Dynamo compiled, where it broke a graph and where it gave up."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from .._compat.torch import dynamo_compilations, dynamo_counters, recompile_reason
from ..backends.counters import Counters, Meter

_LIMIT = re.compile(r"(recompile|cache_size)[ _]limit")


class DynamoMeter(Meter):
    def __init__(self) -> None:
        # Clearing Dynamo's counters replaces its groups, so the earlier ones are kept and added in.
        self._groups: dict[int, tuple[str, Counter[str]]] = {}
        self._records = {id(record): record for record in dynamo_compilations()}
        self._events = Counters()

    def compiles(self) -> int:
        return dynamo_counters().get("frames", Counter())["total"]

    def read(self) -> Counters:
        for name in ("stats", "graph_break", "unimplemented"):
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


def _headline(text: str) -> str:
    return text.strip().partition("\n")[0]
