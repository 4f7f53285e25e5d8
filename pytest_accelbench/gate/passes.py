"""A pass: a new pair of processes visits each open test of one device, the suspects first."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest

from ..workers.assignments import Assignment, WorkerKind
from ..workers.leases import Lease
from .checkout.provenance import FilesCopied, Provenance
from .evidence import Evidence, SideResult
from .pool import Pairs, Started
from .protocol import BASE, HEAD
from .sampler import shuffled
from .suite import Suite
from .visit import visit


class Passes:
    def __init__(
        self,
        tests: Sequence[Evidence],
        suite: Suite,
        pairs: Pairs,
        provenance: Provenance,
        lease: Lease,
        *,
        covers: bool,
    ) -> None:
        """With `covers`, the first pass measures coverage, which a fork would not save."""
        self._tests = tests
        self._suite = suite
        self.pairs = pairs
        self._provenance = provenance
        self._lease = lease
        self._covers = covers
        self._is_first = True
        #: The tests that the current pass has yet to add to.
        self._unvisited: dict[Evidence, None] = {}

    def one_pass(self) -> None:
        due = filter(self._suite.is_due, self._tests)
        self._unvisited = dict.fromkeys(sorted(due, key=lambda each: not each.is_suspect))
        while self._unvisited:
            try:
                self._of_kind(next(iter(self._unvisited)).test.assignment.kind)
            except FilesCopied:  # The pass goes on in new processes, with the test that needed them.
                self.pairs.kill()
        self._is_first = False

    def _of_kind(self, kind: WorkerKind) -> None:
        def left() -> list[Evidence]:
            for evidence in [each for each in self._unvisited if not self._suite.is_due(each)]:
                del self._unvisited[evidence]
            return [each for each in self._unvisited if each.test.assignment.kind == kind]

        def may_fork(evidence: Evidence) -> bool:
            return evidence.may_fork and not (self._covers and self._is_first)

        if tests := list(filter(may_fork, left())):
            template = self.pairs.template(kind)
            if waiting := {each for each in tests if each.is_done_with(template)}:
                if len(waiting) == len(tests) or self.pairs.has_paid_off(kind):
                    self.pairs.retire(kind)
                else:
                    tests = [each for each in tests if each not in waiting]
                    self._unvisited = {each: None for each in self._unvisited if each not in waiting}
            self._side_by_side(tests, self.pairs.forked)
        if tests := [each for each in left() if not (may_fork(each) or each.sequential)]:
            self._side_by_side(tests, self.pairs.fresh)
        if tests := [each for each in left() if each.sequential]:
            if not all(each.as_written for each in tests):  # The templates may hold what a side alone needs.
                self.pairs.close()
            self._one_after_the_other(tests)

    def _side_by_side(
        self, tests: Sequence[Evidence], start: Callable[[Assignment], AbstractContextManager[Started]]
    ) -> None:
        with start(tests[0].test.assignment) as started:
            base, head = started.sides
            overhead = 0.0 if head.is_fork else started.start_time / len(tests)
            # New tests go last, so that both processes have the same history when they are compared.
            ordered = sorted(tests, key=lambda each: not base.has(each.test.nodeid))
            for evidence, following in zip_longest(ordered, ordered[1:]):
                if not (self._suite.is_due(evidence) and base.is_running and head.is_running):
                    return
                sides = [base, head] if base.has(evidence.test.nodeid) else [head]
                results = visit(sides, evidence, following, self._lease, self._suite.share, overhead)
                if BASE in results and evidence.result is None:
                    self._provenance.check(after_tests=True)
                self._provenance.check_unchanged_since(started.copied)
                if any(each.result.device_taken for each in results.values()):
                    self._alternate_on_device_of(evidence)
                    return
                if BASE in results and any(each.result.out_of_memory for each in results.values()):
                    evidence.sequential = True
                    self._suite.note(
                        f"{evidence.test.nodeid} does not fit in memory twice; its processes will alternate"
                    )
                else:
                    self._add(evidence, results, started.number)

    def _alternate_on_device_of(self, refused: Evidence) -> None:
        for evidence in self._tests:
            evidence.sequential |= not set(refused.test.assignment.timed).isdisjoint(evidence.test.assignment.timed)
        self._suite.note(f"the device of {refused.test.nodeid} takes one process at a time; processes will alternate")

    def _one_after_the_other(self, tests: Sequence[Evidence]) -> None:
        assignment = tests[0].test.assignment
        results: dict[Evidence, dict[str, SideResult]] = {evidence: {} for evidence in tests}
        copied = len(self._provenance.copied)
        # In the first pass, the head goes first: what it loads can explain a base that does not start.
        for name in (HEAD, BASE) if self._is_first else shuffled([BASE, HEAD]):
            with self.pairs.fresh(assignment, [name]) as started:
                (side,) = started.sides
                for evidence, following in zip_longest(tests, tests[1:]):
                    if name == HEAD or side.has(evidence.test.nodeid):
                        self._suite.check_interrupt()
                        with self._lease.shared(assignment.used):
                            self.pairs.start([side])  # It may have crashed in the test before.
                        overhead = started.start_time / len(tests)
                        results[evidence] |= visit(
                            [side], evidence, following, self._lease, self._suite.share, overhead
                        )
                        self._provenance.note_opens(after_tests=True)
        self._provenance.check()
        self._provenance.check_unchanged_since(copied)
        for evidence in tests:
            self._add(evidence, results[evidence], started.number)

    def _add(self, evidence: Evidence, results: Mapping[str, SideResult], template: int) -> None:
        errors = [] if BASE in results else self.pairs.collected[BASE].errors_for(evidence.test.nodeid)
        base_error = errors[0].strip().splitlines()[-1].removeprefix("E").strip() if errors else None
        self._suite.add(evidence, results.get(BASE), results[HEAD], base_error, template)
        del self._unvisited[evidence]
