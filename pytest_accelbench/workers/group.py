"""Child pytest processes that run each test together: one process, or one for each rank."""

import os
import queue
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import execnet
import pytest

from .._util import patching
from .._util.units import format_time
from . import bootstrap
from .assignments import WorkerKind
from .leases import INHERITED

_POLL = 0.2
# Once a rank has failed or died, the others may be waiting for it in a collective for good.
_GRACE = 5.0
_EXIT_TIME = 10.0


@dataclass(frozen=True)
class Launch:
    """How to start a child that collects the same tests as this process."""

    args: Sequence[str]
    cwd: Path
    environment: Mapping[str, str]
    options: Mapping[str, Any]
    indices: Mapping[str, int]
    cwd_on_path: bool
    python: str = sys.executable
    #: The module whose `main(channel, job)` the child runs, and what more it needs to know.
    entry: str = "pytest_accelbench.workers.remote"
    extra: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def like(
        cls,
        config: pytest.Config,
        environment: Mapping[str, str],
        options: Mapping[str, Any],
        indices: Mapping[str, int],
    ) -> "Launch":
        invoked = config.invocation_params
        on_path = str(invoked.dir) in sys.path or "" in sys.path  # As after `python -m pytest`.
        return cls([str(arg) for arg in invoked.args], invoked.dir, environment, options, indices, on_path)


class Message(NamedTuple):
    kind: str
    #: For "done", a list with each rank's outcome, or with a sentence in place of one that has none.
    data: Any = None


class _Process:
    def __init__(self, group: Any, python: str, environment: Mapping[str, str], job: dict[str, Any]) -> None:
        spec = execnet.XSpec("popen")
        spec.python = shlex.quote(python)
        # The allocator and OpenMP read their variables before any Python code could set them.
        with patching.environment(dict.fromkeys(os.environ) | dict(environment)):
            self.channel = group.makegateway(spec).remote_exec(bootstrap)
        self.pid: int = self.channel.receive()
        self.log = Path(job["log"])
        self._ended: str | None = None
        self.channel.send(job)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def ended(self, patience: float = 0.0) -> str | None:
        """Say how the process ended, if it has."""
        deadline = time.monotonic() + patience
        while self._ended is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # A wrapper script is its parent.
                return None
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self._ended = f"died from {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
            elif time.monotonic() >= deadline:
                break
            else:
                time.sleep(0.005)
        return self._ended

    def last_words(self, since: int) -> str:
        text = self.log.read_bytes()[since:].decode(errors="replace") if self.log.exists() else ""
        # A fault dump has the innermost frame first, and ends with a list of every extension module.
        start = text.find("Fatal Python error")
        lines = text[start:].splitlines()[:16] if start >= 0 else text.strip().splitlines()[-25:]
        return "".join(f"\n  {line}" for line in lines if not line.startswith("Extension modules"))


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


class WorkerGroup:
    def __init__(self, launch: Launch, worker_kind: WorkerKind) -> None:
        self.worker_kind = worker_kind
        self._timeout: float = launch.options["timeout"]
        self._scratch = Path(tempfile.mkdtemp(prefix="accelbench-crew-"))
        self._group = execnet.Group(execmodel="main_thread_only")
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._children: list[_Process] = []
        self._log_marks: dict[int, int] = {}
        try:
            for rank in range(worker_kind.ranks or 1):
                self._start(launch, rank)
        except BaseException:
            self.kill()
            raise

    def _start(self, launch: Launch, rank: int) -> None:
        environment = {**launch.environment, **self.worker_kind.environment}
        environment |= {INHERITED: "1", "ACCELBENCH_SCRATCH": str(self._scratch)}
        if ranks := self.worker_kind.ranks:
            environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
            environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // ranks)))
            if sys.platform == "linux":
                environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
        options = dict(launch.options)
        if rank and options["profile"]:  # Every rank makes the calls, and rank 0's files are kept.
            options["profile"] = str(self._scratch / f"profile-{rank}")
        job = {
            **launch.extra,
            "package": str(Path(__file__).parents[1] / "__init__.py"),
            "entry": launch.entry,
            "args": list(launch.args),
            "cwd": str(launch.cwd),
            "cwd_on_path": launch.cwd_on_path,
            "options": options,
            "indices": dict(launch.indices),
            "world": self.worker_kind.name,
            "log": str(self._scratch / f"log-{rank}"),
            "basetemp": str(self._scratch / f"tmp-{rank}"),
            "store": str(self._scratch / "store"),
        }
        child = _Process(self._group, launch.python, environment, job)
        self._children.append(child)
        child.channel.setcallback(lambda message: self._inbox.put((rank, message)), endmarker=None)

    def send(self, *message: object) -> None:
        for rank, child in enumerate(self._children):
            if message[0] == "run":
                self._log_marks[rank] = child.log.stat().st_size
            with suppress(OSError):  # It has died, which `receive` reports.
                child.channel.send(message)

    def receive(self, timeout: float | None = None) -> Message:
        """Return what the ranks all say. If they differ, or one dies or is silent, the test is "done"."""
        heard: dict[int, Message | str] = {}
        limit, deadline = timeout, None if timeout is None else time.monotonic() + timeout
        while len(heard) < len(self._children) and (deadline is None or time.monotonic() < deadline):
            try:
                rank, raw = self._inbox.get(timeout=_POLL)
            except queue.Empty:  # A child's own children can keep its pipe open after it has died.
                gone = [rank for rank, child in enumerate(self._children) if rank not in heard and child.ended()]
                if not gone:
                    continue
                rank, raw = gone[0], None
            heard[rank] = message = self._loss(rank) if raw is None else Message(*raw)
            trouble = isinstance(message, str) or (message.kind == "done" and message.data["failed"])
            wait = min(_GRACE, self._timeout) if trouble else self._timeout
            if deadline is None or time.monotonic() + wait < deadline:
                limit, deadline = wait, time.monotonic() + wait
        said = [heard.get(rank) for rank in range(len(self._children))]
        kinds = {each.kind if isinstance(each, Message) else "done" for each in said}
        if isinstance(said[0], Message) and kinds == {said[0].kind} != {"done"}:
            return said[0]
        silence = f"{'had not finished' if heard else 'gave no sign of life'} after {format_time(limit or 0)}"
        if limit == self._timeout:
            silence += " (--accel-timeout)"
        return Message("done", [_outcome(each, silence) for each in said])

    def speaks_within(self, seconds: float) -> bool:
        """Wait until there is something to receive, for that long at most."""
        deadline = time.monotonic() + seconds
        while self._inbox.empty() and time.monotonic() < deadline:
            time.sleep(0.002)
        return not self._inbox.empty()

    def _loss(self, rank: int) -> str:
        child = self._children[rank]
        return (child.ended(patience=1.0) or "stopped early") + child.last_words(self._log_marks.get(rank, 0))

    def pause(self) -> None:
        """Stop the processes outright. Idle OpenMP threads would spin on the cores that another is timed on."""
        for child in self._children:
            child.signal(signal.SIGSTOP)

    def resume(self) -> None:
        for child in self._children:
            child.signal(signal.SIGCONT)

    def dismiss(self) -> None:
        """Let the processes finish their session and exit."""
        self.resume()
        self.send("stop")
        for gateway in list(self._group):
            gateway.exit()

    def close(self) -> None:
        try:
            self.dismiss()
            for child in self._children:
                child.ended(patience=_EXIT_TIME)
        finally:
            self.kill()

    def kill(self) -> None:
        children, self._children = self._children, []
        for child in children:
            child.signal(signal.SIGKILL)
        self._group.terminate(timeout=1.0)
        shutil.rmtree(self._scratch, ignore_errors=True)


def _outcome(said: Message | str | None, silence: str) -> Any:
    if isinstance(said, Message):
        return said.data if said.kind == "done" else "was waiting for the other ranks"
    return said or silence
