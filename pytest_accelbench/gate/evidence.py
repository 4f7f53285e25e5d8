"""What the gate knows about each test, and what each pair of processes adds to that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ..results import Verdict
from ..workers.reports import RemoteResult
from .decision import Limits
from .entry import Entry, Observation
from .inputs import InputCheck, other_settings
from .messages import GatedTest

_ESCAPED = (
    "it starts a Python that may not have the base's code, because of -I, -E or -S or a PYTHONPATH set in the command"
)


@dataclass(frozen=True)
class SideResult:
    """One side's run of one test."""

    result: RemoteResult
    #: By key.
    observations: Mapping[str, Observation] = field(default_factory=dict)
    #: It started a Python that we could not redirect.
    escaped: bool = False


class Evidence:
    def __init__(self, test: GatedTest, limits: Limits, *, only: Collection[str] | None = None) -> None:
        """`only` makes this a second chance for those keys, in which both sides run the head's test."""
        self.test = test
        self.limits = limits
        self._only = only
        self.entries: dict[str, Entry] = {}
        #: The head's run that is reported: its first, or a later one that failed.
        self.result: RemoteResult | None = None
        #: The sides cannot be alive together, so whole processes alternate.
        self.sequential = test.assignment.exclusive
        #: pytest-benchmark's own loop makes the calls, because the gate's fail the test, or miss what it times.
        self.as_written = False

    @property
    def is_open(self) -> bool:
        return self.result is None or any(not entry.settled for entry in self.entries.values())

    @property
    def is_suspect(self) -> bool:
        return self.result is None or any(entry.is_suspect for entry in self.entries.values())

    def entry(self, key: str) -> Entry:
        if key not in self.entries:
            name = f"{self.test.nodeid}::{key}" if key else self.test.nodeid
            self.entries[key] = Entry(name, self.limits, InputCheck(same_test=self._only is not None))
        return self.entries[key]

    def wants(self, key: str) -> bool:
        chosen = self._only is None or key in self._only
        return chosen and not (key in self.entries and self.entries[key].settled)

    def add(self, base: SideResult | None, head: SideResult, base_error: str | None, cases: int) -> None:
        """Take in one pair's runs. With no `base`, the test is new unless `base_error` kept it from being collected."""
        is_plain = any(each.facts.is_plain for each in head.observations.values())
        is_cold = any(each.facts.is_cold for side in (base, head) if side for each in side.observations.values())
        if not self.as_written and (is_cold or (is_plain and head.result.failure)):
            self.as_written = self.sequential = True
            self.result = None
            return
        if self.result is None or head.result.failure:
            self.result = head.result
        open_keys = [key for key, entry in self.entries.items() if not entry.settled]
        keys = list(dict.fromkeys([*head.observations, *(base.observations if base else ()), *open_keys]))
        if not keys and head.result.failure:  # It never reached its benchmark, and still gets a verdict.
            keys = [""]
        for key in filter(self.wants, keys):
            self._add_to(self.entry(key), key, base, head, base_error, cases)

    def _add_to(
        self, entry: Entry, key: str, base: SideResult | None, head: SideResult, base_error: str | None, cases: int
    ) -> None:
        was, now = base.observations.get(key) if base else None, head.observations.get(key)
        if head.result.failure:
            entry.settle(Verdict.INCOMPARABLE, f"the test fails: {head.result.failure.headline}")
        elif now is None:
            entry.settle(Verdict.REMOVED, "it is skipped or no longer measured")
        elif base is None and base_error:
            entry.settle(Verdict.INCOMPARABLE, f"the base side fails: {base_error}")
        elif base is None:
            entry.settle(Verdict.NEW, "the base has no such test")
        elif base.result.failure:
            entry.doubt(Verdict.INCOMPARABLE, f"the base side fails: {base.result.failure.headline}")
        elif was is None and entry.medians:
            entry.doubt(Verdict.INCOMPARABLE, "the base stopped measuring it")
        elif was is None:
            entry.settle(Verdict.NEW, "the base does not measure it")
        elif base.escaped:
            entry.doubt(Verdict.INCOMPARABLE, _ESCAPED)
        elif settings := other_settings(was.facts, now.facts):
            entry.settle(Verdict.INCOMPARABLE, settings)
        elif differs := entry.inputs.difference(was.facts, now.facts):
            entry.doubt(Verdict.INCOMPARABLE, differs)  # The next pair shows whether they are random.
        elif not (was.sampled and now.sampled):
            entry.doubt(Verdict.INCOMPARABLE, "a side left the benchmark before it was timed")
        else:
            entry.weigh(was, now, cases, sequential=self.sequential)
