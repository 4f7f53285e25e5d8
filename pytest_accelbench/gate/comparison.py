"""Collect evidence: pass after pass over the open tests, each pass in a fresh pair of processes."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, groupby, zip_longest

import pytest

from ..workers.assignments import Assignment, plain_assignment
from ..workers.group import Launch
from ..workers.leases import lease_of
from .controller import SideExited, SideController
from .decision import difference, moved_counts
from .evidence import Evidence, SideResult
from .pairing import Slices, paired, take_slices
from .progress import Progress
from .trees import refusal

# With no --accel-gate-time: at least this long, or this many times the first pass.
_LEAST_TIME = 120.0
_FIRST_PASSES = 10


class Comparison:
    def __init__(
        self,
        config: pytest.Config,
        launches: tuple[Launch, Launch],
        assignment_of: Callable[[pytest.Item], Assignment],
        evidence: Mapping[pytest.Item, Evidence],
    ) -> None:
        self._config = config
        self._launches = dict(zip(("base", "head"), launches, strict=True))
        self._assignment_of = assignment_of
        self._evidence = evidence
        self._lease = lease_of(config)
        self._progress = Progress(config)
        self._deadline = math.inf
        # The order of sets and the layout of dicts are luck too: the same for a pair, and new for the next.
        self._hash_seed = random.SystemRandom().randrange(1, 2**31)
        #: The ids of the benchmarks that each side selects.
        self.selected: dict[str, list[str]] = {}
        #: What the base could not collect, by file.
        self.base_errors: dict[str, str] = {}

    def run(self, limit: float | None) -> None:
        started = time.monotonic()
        for item, evidence in self._evidence.items():
            evidence.apart = self._assignment_of(item).exclusive
        if not self._evidence:  # The base may still have benchmarks, all of them removed.
            with self._players(("base", "head"), plain_assignment(isolate=True)):
                return
        for number in count(1):
            if time.monotonic() >= self._deadline or not (waiting := self._open()):
                return
            self._hash_seed += 1
            with self._progress.of_pass(number, len(waiting)):
                for _, group in groupby(waiting, lambda item: self._assignment_of(item).worker_kind):
                    items = list(group)
                    self._together([item for item in items if not self._evidence[item].apart])
                    self._apart([item for item in items if self._evidence[item].apart])
            if number == 1:  # It always completes, so that every test has run and its counts are compared.
                spent = time.monotonic() - started
                self._deadline = started + (limit or max(_LEAST_TIME, _FIRST_PASSES * spent))

    def _open(self) -> list[pytest.Item]:
        return [item for item, evidence in self._evidence.items() if evidence.is_open]

    @contextmanager
    def _players(self, names: Sequence[str], assignment: Assignment) -> Iterator[list[SideController]]:
        players = [SideController(name, self._config, self._launches[name], assignment, self._hash_seed) for name in names]
        with ExitStack() as stack:
            for player in players:
                stack.callback(player.kill)
            with self._lease.shared(assignment.used):
                self._start(players)
            yield players
            for player in players:
                player.dismiss()
            for player in players:
                player.close()

    def _start(self, players: Sequence[SideController]) -> None:
        for player in random.SystemRandom().sample(players, len(players)):
            player.start()
        for player in players:
            player.await_start()
            self.selected[player.name] = player.inventory["benchmarks"]
            if player.name == "base":
                self.base_errors = player.inventory["errors"]

    def _in_time(self, items: Sequence[pytest.Item]) -> Iterator[tuple[pytest.Item, pytest.Item | None]]:
        for item, following in zip_longest(items, items[1:]):
            if time.monotonic() < self._deadline:
                yield item, following

    def _together(self, items: Sequence[pytest.Item]) -> None:
        if not items:
            return
        with self._players(("base", "head"), self._assignment_of(items[0])) as (base, head):
            # New tests go last, so that both processes have the same history when they are compared.
            for item, following in self._in_time(sorted(items, key=lambda item: not base.has(item))):
                takes = self._play([base, head] if base.has(item) else [head], item, following)
                self._check_installed(base, head)
                if len(takes) == 2 and any(take.result.out_of_memory for take in takes):
                    self._evidence[item].apart = True
                    self._progress.note(f"{item.nodeid} does not fit in memory twice; its processes will alternate")
                else:
                    self._add(item, takes[0] if len(takes) == 2 else None, takes[-1])

    def _apart(self, items: Sequence[pytest.Item]) -> None:
        if not items:
            return
        takes: dict[str, dict[pytest.Item, SideResult]] = {"base": {}, "head": {}}
        players = []
        for name in random.SystemRandom().sample(list(takes), 2):
            with self._players((name,), self._assignment_of(items[0])) as (player,):
                players.append(player)
                for item, following in zip_longest(items, items[1:]):
                    if name == "head" or player.has(item):
                        (takes[name][item],) = self._play([player], item, following)
                        self._progress.tick()
        self._check_installed(*players)
        for item, take in takes["head"].items():
            self._add(item, takes["base"].get(item), take)

    def _add(self, item: pytest.Item, base: SideResult | None, head: SideResult) -> None:
        errors = [text for where, text in self.base_errors.items() if item.nodeid.startswith(where)]
        absence = errors[0].strip().splitlines()[-1].removeprefix("E").strip() if errors and not base else None
        cases = max(len(self._evidence), sum(max(1, len(each.entries)) for each in self._evidence.values()))
        self._evidence[item].add(base, head, absence, cases)
        self._progress.compared(self._evidence[item])

    def _play(self, players: Sequence[SideController], item: pytest.Item, following: pytest.Item | None) -> list[SideResult]:
        assignment, evidence = self._assignment_of(item), self._evidence[item]
        with self._lease.shared(assignment.used):
            self._start(players)  # One that crashed in the test before.
            for player in random.SystemRandom().sample(players, len(players)):
                player.begin(item, following, assignment)
            for player in players:
                player.arrive()
            offers = [player.offer for player in players]
            keys = [key for key in offers[-1] if evidence.wants(key) and key in offers[0]]
            keys = [key for key in keys if not difference(offers[0][key], offers[-1][key])]
            slices: list[dict[str, Slices]] = [{} for _ in players]
            operators: list[dict[str, dict[str, float]]] = [{} for _ in players]
            if keys and (len(players) == 2 or evidence.apart):
                with suppress(SideExited), self._lease.alone(assignment.timed):
                    slices = take_slices(players, keys)
                    for key in keys:
                        if evidence.apart or self._is_suspect(key, offers, slices, evidence.threshold):
                            for player, found in zip(players, operators, strict=True):
                                found[key] = player.ask("operators", key)
            first = evidence.result is None
            results = [player.finish(sample_the_rest=first and player.name == "head") for player in players]
        return [SideResult(*each) for each in zip(results, offers, slices, operators, strict=True)]

    @staticmethod
    def _is_suspect(
        key: str,
        offers: Sequence[Mapping[str, Mapping[str, object]]],
        slices: Sequence[dict[str, Slices]],
        threshold: float,
    ) -> bool:
        slower = paired(slices[0][key], slices[1][key]).centre > math.log1p(threshold) / 2
        return slower or bool(moved_counts(offers[0][key], offers[1][key], threshold)[0])

    @staticmethod
    def _check_installed(one: SideController, other: SideController) -> None:
        for name, file in one.installed.items() & other.installed.items():
            raise refusal(
                f"Both sides imported {name} from {file}, not from their own trees. Install the project with "
                "pip install -e, or give the base an environment of its own with --accel-gate-python."
            )
