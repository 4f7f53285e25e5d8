"""The parent's hold on one side of the gate."""

import dataclasses
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from ..workers.assignments import Assignment
from ..workers.group import WorkerGroup, Launch, Message
from ..workers.leases import lease_of
from ..workers.reports import RemoteResult, failed, merge
from .imports import twin
from .trees import Trees, refusal

# glibc moves these thresholds as a process goes along, and with them whether a call's output is mapped afresh
# each time. That luck lasts as long as the process and can double a time, so both sides get fixed ones.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
# Two sets of OpenMP threads on the same cores make a short set-up twenty times slower. Only long ones overlap.
_HEAD_START = 0.25


def launches(config: pytest.Config, launch: Launch, trees: Trees) -> tuple[Launch, Launch]:
    """Return how to start the base and the head."""

    def side(own: Path, other: Path, rootdir: str, *, is_base: bool) -> Launch:
        return dataclasses.replace(
            launch,
            entry="pytest_accelbench.gate.side",
            args=[f"--rootdir={rootdir}", *launch.args],
            environment={**_ALLOCATOR, **launch.environment},
            extra={"own": str(own), "other": str(other), "is_base": is_base},
        )

    def there(path: object) -> str:
        return twin(str(path), trees.head, trees.base)

    def moved(arg: str) -> str:
        option, equals, value = arg.partition("=") if arg.startswith("-") else ("", "", arg)
        file, separator, test = value.partition("::")
        if os.path.isabs(file) or (arg in config.args and (launch.cwd / file).exists()):
            file = there(launch.cwd / file)
        return option + equals + file + separator + test

    base = side(trees.base, trees.head, there(config.rootpath), is_base=True)
    for directory in (config.rootpath, launch.cwd):
        Path(there(directory)).mkdir(parents=True, exist_ok=True)
    environment = dict(base.environment)
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(there(launch.cwd / each) for each in paths.split(os.pathsep))
    base = dataclasses.replace(
        base,
        args=[moved(arg) for arg in base.args],
        cwd=Path(there(launch.cwd)),
        environment=environment,
        options={**launch.options, "profile": None},
        python=_python(launch.options["gate_python"]),
    )
    return base, side(trees.head, trees.base, str(config.rootpath), is_base=False)


def _python(given: str | None) -> str:
    if given is None:
        return sys.executable
    path = os.path.expanduser(given)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if not found:
        raise refusal(f"--accel-gate-python: {given} is neither a Python nor an environment that has one.")
    return os.path.abspath(found)  # Not its real path, which would leave the environment.


class SideExited(Exception):
    """The side stopped taking part in the test: it failed, crashed or hung."""


class SideController:
    def __init__(self, name: str, config: pytest.Config, launch: Launch, assignment: Assignment, hash_seed: int) -> None:
        self.name = name
        self._launch = dataclasses.replace(launch, environment={"PYTHONHASHSEED": str(hash_seed), **launch.environment})
        self._assignment = assignment
        self._lease = lease_of(config)
        self._timeout: float = launch.options["timeout"]
        self._workers: WorkerGroup | None = None
        self._ready = False
        self.inventory: dict[str, Any] = {}
        self._tests: set[str] = set()
        #: The project's packages that it imported from outside both trees.
        self.installed: dict[str, str] = {}
        #: The facts of what the running test is waiting to have timed, by key.
        self.offer: Mapping[str, Any] = {}
        self.result: RemoteResult | None = None

    def start(self) -> None:
        if self._workers is None:
            try:
                self._workers, self._ready = WorkerGroup(self._launch, self._assignment.worker_kind), False
            except (OSError, EOFError, AssertionError) as error:
                raise refusal(f"{self._launch.python} did not start as a Python ({error!r}).") from None

    def await_start(self) -> None:
        assert self._workers
        if not self._ready:
            kind, data = self._workers.receive(self._timeout)
            if kind != "ready":
                raise refusal(f"The {self.name} side never got to its tests: it {data[0]}")
            self.inventory, self._tests, self._ready = data, set(data["tests"]), True
            self._check_imports(data)

    def has(self, item: pytest.Item) -> bool:
        return item.nodeid in self._tests

    def begin(self, item: pytest.Item, following: pytest.Item | None, assignment: Assignment) -> None:
        """Start a test. `arrive` then waits for it to reach its benchmark, or its end."""
        assert self._workers
        self._item, self._assignment, self.offer, self.result = item, assignment, {}, None
        if self.has(item):
            self._workers.resume()
            self._workers.send("run", item.nodeid, following and following.nodeid)
            if self._workers.speaks_within(_HEAD_START):
                self._listen()
        else:
            self.result = failed(item, "The gate's process has no test of this id. Ids must not vary between runs.")

    def arrive(self) -> None:
        if self.result is None and not self.offer:
            self._listen()

    def ask(self, *command: object) -> Any:
        """Let this side run, alone, until it has answered."""
        assert self._workers
        self._workers.resume()
        self._workers.send(*command)
        message = self._listen()
        if message.kind != "answer":
            raise SideExited
        return message.data

    def finish(self, *, sample_the_rest: bool) -> RemoteResult:
        while self.result is None:
            assert self._workers
            self._workers.resume()
            self._workers.send("finish", sample_the_rest)
            self._listen()
        return self.result

    def _listen(self) -> Message:
        assert self._workers
        with ExitStack() as timed:
            while (message := self._workers.receive(self._timeout)).kind in ("alone", "shared"):
                timed.close()
                if message.kind == "alone":
                    timed.enter_context(self._lease.alone(self._assignment.timed))
                self._workers.send("go")
        self._workers.pause()
        if message.kind == "offer":
            self.offer = message.data
        elif message.kind == "done":
            for outcome in message.data:
                if isinstance(outcome, dict):
                    self._check_imports(outcome)
            self.result = merge(self._item, message.data, f"This is a crash, not a slowdown: the {self.name} side")
            if not self.result.reusable:
                self.kill()
        return message

    def _check_imports(self, report: Mapping[str, Any]) -> None:
        self.installed |= report["installed"]
        for name, file in report["foreign"].items():
            raise refusal(
                f"The {self.name} side imported {name} from the other tree ({file}). Remove what points there: "
                "an absolute path in a conftest, an ini file or the environment."
            )

    def dismiss(self) -> None:
        if self._workers:
            self._workers.dismiss()

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None

    def kill(self) -> None:
        if self._workers:
            self._workers.kill()
        self._workers = None
