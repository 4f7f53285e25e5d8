"""Collect evidence: pass after pass over the open tests, each pass in a fresh pair of processes."""

import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, groupby, zip_longest

from ..workers.assignments import Assignment, WorkerKind
from ..workers.group import Launch
from ..workers.leases import Lease
from .controller import SideController, SideExited, SideNeverStarted
from .decision import Limits, moved_figures
from .entry import Observation
from .evidence import Evidence, SideResult
from .inputs import other_settings
from .messages import BASE, HEAD, GatedTest, Profile, Profiled, RunGated, SideCollected
from .pairing import Sampled, paired, shuffled, take_slices
from .progress import Progress
from .provenance import FilesLent, Provenance

# With no --accel-gate-time: at least this long, or this many times the first pass.
_LEAST_TIME = 120.0
_FIRST_PASSES = 10


class Passes:
    def __init__(
        self, launches: Mapping[str, Launch], provenance: Provenance, lease: Lease, progress: Progress
    ) -> None:
        self._launches = launches
        self.provenance = provenance
        self._lease = lease
        self._progress = progress
        self._evidence: Sequence[Evidence] = ()
        #: The tests that the current pass has yet to add to.
        self._unvisited: dict[Evidence, None] = {}
        self._deadline = math.inf
        # The order of sets and the layout of dicts are luck too: the same for a pair, and new for the next.
        self._hash_seed = random.SystemRandom().randrange(1, 2**31)
        #: What each side found when it collected.
        self.collected: dict[str, SideCollected] = {}

    def survey(self) -> Sequence[GatedTest]:
        """Have both sides collect and run nothing. Return the head's benchmarks."""
        while True:
            with suppress(FilesLent), self._sides((BASE, HEAD), None, Assignment().used):
                return self.collected[HEAD].benchmarks

    def run(self, evidence: Sequence[Evidence], limit: float | None) -> None:
        self._evidence, started = evidence, time.monotonic()
        for number in count(1):
            self._unvisited = dict.fromkeys(filter(self._is_due, evidence))
            if not self._unvisited:
                return
            self._hash_seed += 1
            with self._progress.of_pass(number, len(self._unvisited)):
                self._one_pass()
            if number == 1:  # It always completes, so that every test has run and its counts are compared.
                self.provenance.stop_watching()
                spent = time.monotonic() - started
                self._deadline = started + (limit or max(_LEAST_TIME, _FIRST_PASSES * spent))

    def run_if_it_starts(self, evidence: Sequence[Evidence], limit: float | None) -> None:
        """The same, for a base that may not load at all: the head's conftest can need what its code lacks."""
        with suppress(SideNeverStarted):
            self.run(evidence, limit)

    def _is_due(self, evidence: Evidence) -> bool:
        return evidence.is_open and (time.monotonic() < self._deadline or evidence.is_suspect)

    def _one_pass(self) -> None:
        while True:
            with suppress(FilesLent):  # The pass goes on in new processes, with the test that needed them.
                for _, group in groupby(list(self._unvisited), lambda each: each.test.assignment.kind):
                    tests = list(group)
                    self._side_by_side([each for each in tests if not each.sequential])
                    self._one_after_the_other([each for each in tests if each.sequential and each in self._unvisited])
                return

    @contextmanager
    def _sides(
        self, names: Sequence[str], kind: WorkerKind | None, used: Sequence[str]
    ) -> Iterator[list[SideController]]:
        sides = [
            SideController(name, self._launches[name], kind, self._lease, self.provenance, self._hash_seed)
            for name in names
        ]
        with ExitStack() as stack:
            for side in sides:
                stack.callback(side.kill)
            with self._lease.shared(used):
                self._start(sides)
            if len(sides) == 2:
                self.provenance.check()
            else:
                self.provenance.note_opens()
            yield sides
            for side in sides:
                side.dismiss()
            for side in sides:
                side.close()

    def _start(self, sides: Sequence[SideController]) -> None:
        for side in shuffled(sides):
            side.start()
        for side in reversed(sides):  # The head first: what it loads can explain a base that does not start.
            try:
                side.await_start()
            except SideNeverStarted:
                self.provenance.check()
                raise
            self.collected[side.name] = side.collected

    def _side_by_side(self, tests: Sequence[Evidence]) -> None:
        if not tests:
            return
        assignment = tests[0].test.assignment
        with self._sides((BASE, HEAD), assignment.kind, assignment.used) as (base, head):
            # New tests go last, so that both processes have the same history when they are compared.
            ordered = sorted(tests, key=lambda each: not base.has(each.test.nodeid))
            for evidence, following in zip_longest(ordered, ordered[1:]):
                if not self._is_due(evidence):  # The time has run out. The next pass takes the suspects alone.
                    break
                sides = [base, head] if base.has(evidence.test.nodeid) else [head]
                results = self._run_test(sides, evidence, following)
                if BASE in results:
                    self.provenance.check(after_tests=True)
                if BASE in results and any(each.result.out_of_memory for each in results.values()):
                    evidence.sequential = True
                    self._progress.note(
                        f"{evidence.test.nodeid} does not fit in memory twice; its processes will alternate"
                    )
                else:
                    self._add(evidence, results)

    def _one_after_the_other(self, tests: Sequence[Evidence]) -> None:
        if not tests:
            return
        assignment = tests[0].test.assignment
        results: dict[Evidence, dict[str, SideResult]] = {evidence: {} for evidence in tests}
        # In the first pass, the head goes first, as in `_start`.
        for name in (HEAD, BASE) if self._deadline == math.inf else shuffled([BASE, HEAD]):
            with self._sides((name,), assignment.kind, assignment.used) as (side,):
                for evidence, following in zip_longest(tests, tests[1:]):
                    if name == HEAD or side.has(evidence.test.nodeid):
                        results[evidence] |= self._run_test([side], evidence, following)
                        self.provenance.note_opens(after_tests=True)
                        self._progress.tick()
        self.provenance.check()
        for evidence in tests:
            self._add(evidence, results[evidence])

    def _add(self, evidence: Evidence, results: Mapping[str, SideResult]) -> None:
        errors = [] if BASE in results else self.collected[BASE].errors_for(evidence.test.nodeid)
        base_error = errors[0].strip().splitlines()[-1].removeprefix("E").strip() if errors else None
        cases = sum(max(1, len(each.entries)) for each in self._evidence)
        evidence.add(results.get(BASE), results[HEAD], base_error, cases)
        del self._unvisited[evidence]
        self._progress.compared(evidence)

    def _run_test(
        self, sides: Sequence[SideController], evidence: Evidence, following: Evidence | None
    ) -> dict[str, SideResult]:
        """Run a test on one side or both, and time in slices what can be compared."""
        assignment = evidence.test.assignment
        request = RunGated(evidence.test.nodeid, following.test.nodeid if following else None, evidence.as_written)
        with self._lease.shared(assignment.used):
            self._start(sides)  # One that crashed in the test before.
            for side in shuffled(sides):
                side.begin(request, assignment)
            for side in sides:
                side.arrive()
            facts = [side.facts for side in sides]
            keys = [key for key in facts[-1] if evidence.wants(key) and key in facts[0]]
            keys = [key for key in keys if not other_settings(facts[0][key], facts[-1][key])]
            sampled: list[dict[str, Sampled]] = [{} for _ in sides]
            profiles: list[dict[str, Profiled]] = [{} for _ in sides]
            if keys and (len(sides) == 2 or evidence.sequential):
                with suppress(SideExited), self._lease.alone(assignment.timed):
                    sampled = take_slices(sides, keys)
                    for key in keys:
                        if evidence.sequential or _looks_worse(key, sides, sampled, evidence.limits):
                            for side, found in zip(sides, profiles, strict=True):
                                found[key] = side.ask(Profile(key), Profiled)
            first, results = evidence.result is None, {}
            for at, side in enumerate(sides):
                seen = {
                    key: Observation(each, sampled[at].get(key), profiles[at].get(key))
                    for key, each in facts[at].items()
                }
                result = side.finish(sample_the_rest=first and side.name == HEAD)
                results[side.name] = SideResult(result, seen, side.escaped)
        return results


def _looks_worse(
    key: str, sides: Sequence[SideController], sampled: Sequence[Mapping[str, Sampled]], limits: Limits
) -> bool:
    """Tell whether a case may turn out red, so that profiles are worth taking to explain it."""
    (base, head), (before, after) = sides, (each[key] for each in sampled)
    slower = paired(before.slices, after.slices).centre > math.log1p(limits.threshold) / 2
    stalls = after.mean > before.mean * (1 + 2 * limits.threshold)
    return slower or stalls or bool(moved_figures(base.facts[key], head.facts[key], limits).worse)
