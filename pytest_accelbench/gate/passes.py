"""Collect evidence: pass after pass over the open tests, each pass in a fresh pair of processes."""

import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, groupby, zip_longest

from ..errors import CannotCompare
from ..workers.assignments import Assignment, WorkerKind
from ..workers.group import Launch
from ..workers.leases import Lease
from .controller import SideController, SideExited
from .decision import difference, moved_figures
from .evidence import Evidence, SideResult
from .messages import GatedTest, Profile, Profiled, SideCollected
from .pairing import Slices, paired, shuffled, take_slices
from .progress import Progress

BASE, HEAD = "base", "head"
# With no --accel-gate-time: at least this long, or this many times the first pass.
_LEAST_TIME = 120.0
_FIRST_PASSES = 10


class Passes:
    def __init__(self, base: Launch, head: Launch, lease: Lease, progress: Progress) -> None:
        self._launches = {BASE: base, HEAD: head}
        self._lease = lease
        self._progress = progress
        self._evidence: Sequence[Evidence] = ()
        self._deadline = math.inf
        # The order of sets and the layout of dicts are luck too: the same for a pair, and new for the next.
        self._hash_seed = random.SystemRandom().randrange(1, 2**31)
        #: What each side found when it collected.
        self.collected: dict[str, SideCollected] = {}

    def survey(self) -> Sequence[GatedTest]:
        """Have both sides collect and run nothing. Return the head's benchmarks."""
        with self._sides((BASE, HEAD), None, Assignment().used):
            return self.collected[HEAD].benchmarks

    def run(self, evidence: Sequence[Evidence], limit: float | None) -> None:
        self._evidence, started = evidence, time.monotonic()
        for number in count(1):
            waiting = [each for each in evidence if each.is_open]
            if not waiting or time.monotonic() >= self._deadline:
                return
            self._hash_seed += 1
            with self._progress.of_pass(number, len(waiting)):
                for _, group in groupby(waiting, lambda each: each.test.assignment.kind):
                    tests = list(group)
                    self._side_by_side([each for each in tests if not each.sequential])
                    self._one_after_the_other([each for each in tests if each.sequential])
            if number == 1:  # It always completes, so that every test has run and its counts are compared.
                spent = time.monotonic() - started
                self._deadline = started + (limit or max(_LEAST_TIME, _FIRST_PASSES * spent))

    @contextmanager
    def _sides(
        self, names: Sequence[str], kind: WorkerKind | None, used: Sequence[str]
    ) -> Iterator[list[SideController]]:
        sides = [SideController(name, self._launches[name], kind, self._lease, self._hash_seed) for name in names]
        with ExitStack() as stack:
            for side in sides:
                stack.callback(side.kill)
            with self._lease.shared(used):
                self._start(sides)
            yield sides
            for side in sides:
                side.dismiss()
            for side in sides:
                side.close()

    def _start(self, sides: Sequence[SideController]) -> None:
        for side in shuffled(sides):
            side.start()
        for side in sides:
            side.await_start()
            self.collected[side.name] = side.collected

    def _side_by_side(self, tests: Sequence[Evidence]) -> None:
        if not tests:
            return
        assignment = tests[0].test.assignment
        with self._sides((BASE, HEAD), assignment.kind, assignment.used) as (base, head):
            # New tests go last, so that both processes have the same history when they are compared.
            ordered = sorted(tests, key=lambda each: not base.has(each.test.nodeid))
            for evidence, following in zip_longest(ordered, ordered[1:]):
                if time.monotonic() >= self._deadline:
                    break
                sides = [base, head] if base.has(evidence.test.nodeid) else [head]
                results = self._run_test(sides, evidence, following)
                _refuse_a_shared_copy(base, head)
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
        sides = []
        for name in shuffled([BASE, HEAD]):
            with self._sides((name,), assignment.kind, assignment.used) as (side,):
                sides.append(side)
                for evidence, following in zip_longest(tests, tests[1:]):
                    if name == HEAD or side.has(evidence.test.nodeid):
                        results[evidence] |= self._run_test([side], evidence, following)
                        self._progress.tick()
        _refuse_a_shared_copy(*sides)
        for evidence in tests:
            self._add(evidence, results[evidence])

    def _add(self, evidence: Evidence, results: Mapping[str, SideResult]) -> None:
        errors = [] if BASE in results else self.collected[BASE].errors_for(evidence.test.nodeid)
        base_error = errors[0].strip().splitlines()[-1].removeprefix("E").strip() if errors else None
        cases = sum(max(1, len(each.entries)) for each in self._evidence)
        evidence.add(results.get(BASE), results[HEAD], base_error, cases)
        self._progress.compared(evidence)

    def _run_test(
        self, sides: Sequence[SideController], evidence: Evidence, following: Evidence | None
    ) -> dict[str, SideResult]:
        """Run a test on one side or both, and time in slices what can be compared."""
        assignment = evidence.test.assignment
        with self._lease.shared(assignment.used):
            self._start(sides)  # One that crashed in the test before.
            for side in shuffled(sides):
                side.begin(evidence.test.nodeid, following.test.nodeid if following else None, assignment)
            for side in sides:
                side.arrive()
            facts = [side.facts for side in sides]
            keys = [key for key in facts[-1] if evidence.wants(key) and key in facts[0]]
            keys = [key for key in keys if not difference(facts[0][key], facts[-1][key])]
            slices: list[dict[str, Slices]] = [{} for _ in sides]
            operators: list[dict[str, Mapping[str, float]]] = [{} for _ in sides]
            if keys and (len(sides) == 2 or evidence.sequential):
                with suppress(SideExited), self._lease.alone(assignment.timed):
                    slices = take_slices(sides, keys)
                    for key in keys:
                        if evidence.sequential or _is_suspect(key, sides, slices, evidence.threshold):
                            for side, found in zip(sides, operators, strict=True):
                                found[key] = side.ask(Profile(key), Profiled).operators
            first = evidence.result is None
            results = [side.finish(sample_the_rest=first and side.name == HEAD) for side in sides]
        return {
            side.name: SideResult(results[at], facts[at], slices[at], operators[at]) for at, side in enumerate(sides)
        }


def _is_suspect(
    key: str, sides: Sequence[SideController], slices: Sequence[Mapping[str, Slices]], threshold: float
) -> bool:
    """Tell whether a case may turn out red, so that profiles are worth taking to explain it."""
    base, head = sides
    slower = paired(slices[0][key], slices[1][key]).centre > math.log1p(threshold) / 2
    return slower or bool(moved_figures(base.facts[key], head.facts[key], threshold).worse)


def _refuse_a_shared_copy(one: SideController, other: SideController) -> None:
    if shared := sorted(one.installed.items() & other.installed.items()):
        raise CannotCompare(
            f"Both sides imported {', '.join(f'{name} from {file}' for name, file in shared)}, not from their own "
            "trees. Install the project with pip install -e, or give the base an environment of its own with "
            "--accel-gate-python."
        )
