"""What the gate knows about each test, and what each pair of processes adds to that."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from ..measure.timing.sampling import CallInfo
from ..results import Verdict
from ..workers.reports import RemoteResult, failed
from .entry import Entry, Observation
from .inputs import InputCheck, other_settings
from .protocol import BASE, HEAD, GatedTest, SideFinished
from .sampler import Effort
from .stats.sequential import Limits, Peers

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
    #: It ran in a fork, or without its checks.
    took_shortcut: bool = False


def _failing_if_untimeable(base: SideResult | None, head: SideResult) -> SideResult:
    """A call that the timer refuses is skipped. Where the base's was timed, that would hide any slowdown."""
    finished = head.result.finished
    if base and isinstance(finished, SideFinished) and not head.result.failure:
        for key, reason in finished.untimeable.items():
            if key in base.observations and base.observations[key].is_timed:
                result = failed(f"The base's {repr(key) if key else 'call'} was timed, and this one is not. {reason}")
                return dataclasses.replace(head, result=result)
    return head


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
        #: It went wrong in a fork, or without its checks, so it gets neither shortcut.
        self._in_full = False
        #: By side, what the latest full run in which both passed found.
        self._known: dict[str, dict[str, CallInfo]] = {}

    @property
    def may_fork(self) -> bool:
        return not (self.sequential or self.as_written or self._in_full)

    @property
    def _open_entries(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if not entry.settled]

    def known(self) -> Mapping[str, Mapping[str, CallInfo]]:
        """Return what each side need not find out again."""
        in_full = self._in_full or self.as_written or any(entry.needs_full_run for entry in self._open_entries)
        return {} if in_full else self._known

    def is_done_with(self, template: int | None) -> bool:
        """Tell whether more forks of those templates would add little."""
        return self.result is not None and all(entry.is_done_with(template) for entry in self._open_entries)

    def is_cold(self, info: Iterable[Mapping[str, CallInfo]]) -> bool:
        """Tell whether this run has just shown that the test must be timed as it is written."""
        return not self.as_written and any(each.is_cold for side in info for each in side.values())

    def effort(self, key: str, share: float, overhead: float) -> Effort:
        entry = self.entries.get(key) or self._new_entry(key)
        return Effort(0.0, in_a_row=False) if self.as_written else entry.effort(share, overhead)

    def wants_profile(self, key: str) -> bool:
        return key in self.entries and self.entries[key].wants_profile

    @property
    def is_open(self) -> bool:
        return self.result is None or any(not entry.settled for entry in self.entries.values())

    @property
    def is_suspect(self) -> bool:
        return self.result is None or any(entry.is_suspect for entry in self.entries.values())

    def entry(self, key: str) -> Entry:
        if key not in self.entries:
            self.entries[key] = self._new_entry(key)
        return self.entries[key]

    def _new_entry(self, key: str) -> Entry:
        name = f"{self.test.nodeid}::{key}" if key else self.test.nodeid
        return Entry(name, self.limits, InputCheck(same_test=self._only is not None))

    def wants(self, key: str) -> bool:
        chosen = self._only is None or key in self._only
        return chosen and not (key in self.entries and self.entries[key].settled)

    def add(
        self, base: SideResult | None, head: SideResult, base_error: str | None, template: int, peers: Peers
    ) -> str | None:
        """Take in one pair's runs, and return a remark if it has to be run in another way.

        With no `base`, the test is new unless `base_error` kept it from being collected.
        """
        head = _failing_if_untimeable(base, head)
        sides = {name: side for name, side in ((BASE, base), (HEAD, head)) if side}
        info = {name: {key: each.info for key, each in side.observations.items()} for name, side in sides.items()}
        any_failed = any(side.result.failure for side in sides.values())
        fails_our_calls = head.result.failure and any(each.is_plain for each in info[HEAD].values())
        if self.is_cold(info.values()) or (fails_our_calls and not self.as_written):
            self.as_written, self.result = True, None
            self.sequential |= bool(fails_our_calls)
            for entry in self._open_entries:
                entry.timed.clear()
            return None
        was_timed = {key for key, entry in self.entries.items() if entry.timed and not entry.settled}
        if not any_failed and head.took_shortcut and any(was_timed - set(each) for each in info.values()):
            self._in_full = True
            for entry in self._open_entries:
                entry.timed.clear()
            return f"{self.test.nodeid} stopped measuring, and is run again in fresh processes"
        if any_failed and head.took_shortcut:
            self._in_full = True
            if head.result.failure:
                self.result = None
                return f"{self.test.nodeid} failed, and is run again in fresh processes: {head.result.failure.headline}"
        if base and not any_failed and not self.known():
            self._known = {
                name: {key: dataclasses.replace(each, arguments={}) for key, each in found.items()}
                for name, found in info.items()
            }
        if self.result is None or head.result.failure:
            self.result = head.result
        open_keys = [key for key, entry in self.entries.items() if not entry.settled]
        keys = list(dict.fromkeys([*head.observations, *(base.observations if base else ()), *open_keys]))
        if not keys and head.result.failure:  # It never reached its benchmark, and still gets a verdict.
            keys = [""]
        for key in filter(self.wants, keys):
            self._add_to(self.entry(key), key, base, head, base_error, template, peers)
        return None

    def _add_to(
        self,
        entry: Entry,
        key: str,
        base: SideResult | None,
        head: SideResult,
        base_error: str | None,
        template: int,
        peers: Peers,
    ) -> None:
        entry.template = template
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
        elif was is None and entry.timed:
            entry.doubt(Verdict.INCOMPARABLE, "the base stopped measuring it")
        elif was is None:
            entry.settle(Verdict.NEW, "the base does not measure it")
        elif base.escaped:
            entry.doubt(Verdict.INCOMPARABLE, _ESCAPED)
        elif settings := other_settings(was.info, now.info):
            entry.settle(Verdict.INCOMPARABLE, settings)
        elif differs := entry.inputs.difference(was.info, now.info):
            entry.doubt(Verdict.INCOMPARABLE, differs)  # The next pair shows whether they are random.
        elif not now.is_timed:
            entry.weigh_readings(was, now, peers)
        elif not (was.sampled and now.sampled):
            entry.doubt(Verdict.INCOMPARABLE, "a side left the benchmark before it was timed")
        else:
            entry.weigh(was, now, peers, sequential=self.sequential)
            entry.weigh_readings(was, now, peers)
