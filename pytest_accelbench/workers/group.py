"""Child pytest processes that run each test together: one process, or one for each rank."""

import dataclasses
import os
import pickle
import queue
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import execnet
import pytest

from .._util.scratch import scratch_directory
from .._util.units import format_time
from ..options import Options
from . import coverage
from .assignments import WorkerKind
from .fork import Fork
from .leases import INHERITED
from .messages import (
    Connection,
    Ended,
    Finished,
    Forked,
    Job,
    LeaseGranted,
    LeaseWanted,
    Lost,
    Message,
    NotForked,
    RunTest,
    Stop,
    decode,
)
from .process import Process
from .remote import Remote

_POLL = 0.2
# Once a rank has failed or died, the others may be waiting for it in a collective for good.
_GRACE = 5.0
_EXIT_TIME, _FORK_TIME = 10.0, 60.0


@dataclass(frozen=True)
class Launch:
    """A pytest command, and how to run it in a child."""

    args: Sequence[str]
    cwd: Path
    environment: Mapping[str, str]
    options: Options
    #: The device that an xdist worker has leased, by backend.
    indices: Mapping[str, int] = field(default_factory=dict)
    #: As after `python -m pytest`.
    cwd_on_path: bool = False
    #: Where this process combines pytest-cov's data. With `None`, the child's is dropped.
    coverage_file: str | None = None
    python: str = sys.executable
    #: Makes the plugin that drives the child. It is pickled.
    remote: Callable[[Connection, Job], Remote] = Remote

    @classmethod
    def like(
        cls, config: pytest.Config, environment: Mapping[str, str], options: Options, indices: Mapping[str, int]
    ) -> "Launch":
        """Return how to start a child that collects the same tests as this process."""
        invoked = config.invocation_params
        on_path = str(invoked.dir) in sys.path or "" in sys.path
        return cls(
            [str(arg) for arg in invoked.args],
            invoked.dir,
            environment,
            options,
            indices,
            on_path,
            coverage.data_file(),
        )


class CannotFork(Exception):
    """It carries the reason."""


class Group:
    """Processes that are told the same things, and answer as one."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._inbox: queue.SimpleQueue[tuple[int, bytes | None]] = queue.SimpleQueue()
        self._processes: list[Process | Fork] = []
        self._early: list[tuple[int, bytes | None]] = []
        self._is_interrupted = False

    def _deliver(self, rank: int, data: bytes | None) -> None:
        self._inbox.put((rank, data))

    def send(self, message: Message) -> None:
        for process in self._processes:
            if isinstance(message, RunTest):
                process.mark_log()
            with suppress(OSError):  # It has died, which `receive` reports.
                process.send(message.encode())

    def receive(
        self, timeout: float | None = None, alone: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> Message:
        """Return what the ranks say next. Meanwhile, hold `alone` for them through each of their timed spans."""
        with ExitStack() as timed:
            while isinstance(message := self._hear(timeout), LeaseWanted):
                timed.close()
                if message.exclusive:
                    timed.enter_context(alone())
                self.send(LeaseGranted())
        return message

    def _hear(self, timeout: float | None) -> Message:
        """Return what the ranks all say. If they differ, or one dies or is silent, the test has ended."""
        heard: dict[int, Message | Lost] = {}
        limit, deadline = timeout, None if timeout is None else time.monotonic() + timeout
        while len(heard) < len(self._processes) and (deadline is None or time.monotonic() < deadline):
            try:
                rank, data = self._early.pop() if self._early else self._inbox.get(timeout=_POLL)
            except queue.Empty:  # A child's own children can keep its pipe open after it has died.
                gone = [rank for rank, each in enumerate(self._processes) if rank not in heard and each.has_ended()]
                if not gone:
                    continue
                rank, data = gone[0], None
            heard[rank] = message = self._processes[rank].loss() if data is None else decode(data)
            trouble = isinstance(message, Lost) or (isinstance(message, Finished) and message.failure)
            wait = min(_GRACE, self._timeout) if trouble else self._timeout
            if deadline is None or time.monotonic() + wait < deadline:
                limit, deadline = wait, time.monotonic() + wait
        silence = f"{'had not finished' if heard else 'gave no sign of life'} after {format_time(limit or 0)}"
        if limit == self._timeout:
            silence += " (--accel-timeout)"
        said = [heard.get(rank, Lost(silence)) for rank in range(len(self._processes))]
        if len(set(map(type, said))) == 1 and not isinstance(said[0], Finished | Lost):
            return said[0]
        waiting = Lost("was waiting for the other ranks")
        return Ended([each if isinstance(each, Finished | Lost) else waiting for each in said])

    @property
    def is_running(self) -> bool:
        return bool(self._processes)

    def speaks_within(self, seconds: float) -> bool:
        """Wait until there is something to receive, for that long at most."""
        with suppress(queue.Empty):
            self._early = self._early or [self._inbox.get(timeout=seconds)]
        return bool(self._early)

    def interrupt(self) -> None:
        """Give the processes one Ctrl-C, on which pytest tears down their fixtures. `close` waits for that."""
        was_interrupted, self._is_interrupted = self._is_interrupted, True
        for process in self._processes if not was_interrupted else ():
            process.signal(signal.SIGINT)
        self.resume()

    def pause(self) -> None:
        """Stop the processes outright. Idle OpenMP threads would spin on the cores that another is timed on."""
        for process in self._processes:
            process.signal(signal.SIGSTOP)

    def resume(self) -> None:
        for process in self._processes:
            process.signal(signal.SIGCONT)

    def dismiss(self) -> None:
        """Let the processes finish their session and exit."""
        self.resume()
        self.send(Stop())

    def close(self) -> None:
        try:
            self.dismiss()
            deadline = time.monotonic() + _EXIT_TIME
            for process in self._processes:
                process.has_ended(patience=deadline - time.monotonic())
        finally:
            self.kill()

    def kill(self) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            process.kill()


class WorkerGroup(Group):
    def __init__(self, launch: Launch, kind: WorkerKind | None) -> None:
        super().__init__(launch.options.timeout)
        self._stack = ExitStack()
        self._scratch = self._stack.enter_context(scratch_directory())
        self._gateways = execnet.Group()
        self._forks: list[Fork] = []
        try:
            for rank in range((kind and kind.ranks) or 1):
                self._start(launch, kind, rank)
        except BaseException:
            self.kill()
            raise

    def _start(self, launch: Launch, kind: WorkerKind | None, rank: int) -> None:
        environment = {**launch.environment, **(kind.environment if kind else {})}
        environment = {k: v for k, v in environment.items() if not k.startswith(coverage.SUBPROCESS_VARIABLES)}
        environment |= {INHERITED: "1", "ACCELBENCH_SCRATCH": str(self._scratch)}
        if kind and kind.ranks:
            environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            environment |= {"WORLD_SIZE": str(kind.ranks), "LOCAL_WORLD_SIZE": str(kind.ranks)}
            environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // kind.ranks)))
            if sys.platform == "linux":
                environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
        options = launch.options
        if rank and options.profile:  # Every rank makes the calls, and rank 0's files are kept.
            options = dataclasses.replace(options, profile=str(self._scratch / f"profile-{rank}"))
        basetemp, store, log = (self._scratch / name for name in (f"tmp-{rank}", "store", f"log-{rank}"))
        process = Process(self._gateways, launch.python, environment, launch.cwd, log, cwd_on_path=launch.cwd_on_path)
        self._processes.append(process)
        coverage_file = launch.coverage_file or str(self._scratch / "coverage")
        job = Job(launch.args, options, kind, launch.indices, str(basetemp), str(store), coverage_file)
        with suppress(OSError):  # It has died, which `receive` reports.
            process.send(pickle.dumps(launch.remote, protocol=5))
            process.send(job.encode())
        process.channel.setcallback(partial(self._deliver, rank), endmarker=None)

    def ask_for_fork(self, preload: Sequence[str]) -> None:
        """Have each process fork. They must have run no test, and their earlier forks must have ended."""
        (self._scratch / "store").unlink(missing_ok=True)
        self._forks = [Fork(preload) for _ in self._processes]
        for process, fork in zip(self._processes, self._forks, strict=True):
            with suppress(OSError):  # It has died, which `receive` reports.
                process.send(fork.request.encode())

    def await_fork(self) -> Group:
        group = Group(self._timeout)
        group._processes += self._forks
        forks, self._forks = self._forks, []
        patience = min(self._timeout, _FORK_TIME)
        try:
            answer = self.receive(patience)
            if isinstance(answer, Ended):
                self.kill()
            if not isinstance(answer, Forked):
                raise CannotFork(answer.reason if isinstance(answer, NotForked) else "a process refused or hung")
            for rank, fork in enumerate(forks):
                fork.attach(partial(group._deliver, rank), patience)
        except BaseException as error:
            group.kill()
            if isinstance(error, OSError | EOFError):
                raise CannotFork("the fork died or hung") from None
            raise
        return group

    def dismiss(self) -> None:
        super().dismiss()
        for gateway in list(self._gateways):
            gateway.exit()

    def kill(self) -> None:
        super().kill()
        self._gateways.terminate(timeout=1.0)
        self._stack.close()
