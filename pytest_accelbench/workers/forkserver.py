"""In a child: become a template, whose forks run the tests. Only Linux shows enough to tell when that is safe."""

import ctypes
import os
import random
import re
import signal
import stat
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from .._compat.python import forget_exit_handlers, run_exit_handlers
from .messages import Connection, Forked, ForkWanted, NotForked
from .pipes import Pipes
from .ties import ties_noted

_OPENMP = re.compile(rb" (/.*/lib[gi]?omp[^/\n]*)$", re.MULTILINE)
_SHARED_MEMORY = re.compile(rb"^\S+ .w.s ", re.MULTILINE)
_STATELESS = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
# A thread that has been told to end stays listed for a moment.
_THREAD_EXIT = 0.2


class Template:
    """Make this before any of the user's code has run: the threads and files that exist then are ours."""

    def __init__(self) -> None:
        self.is_fork = False
        self._our_threads = _threads()
        self._our_files: set[tuple[int, int]] = set()
        self._latest: int | None = None
        self._clutter: list[bytes] = []
        self._ties: list[str] = []
        self._while_loading = ExitStack()
        self._while_loading.enter_context(ties_noted(self._ties.append))

    def adopt_open_files(self) -> None:
        """Call this once pytest has opened the files in which it captures output."""
        self._our_files = {(status.st_dev, status.st_ino) for _, status in _open_files()}

    def has_loaded(self) -> None:
        """Call this once the tests have been collected."""
        self._while_loading.close()

    def fork(self, parent: Connection, request: ForkWanted) -> Connection:
        """Answer the request. Return `parent` here, and in the fork its own line to the parent."""
        self._end_latest()
        try:
            if obstacle := self._obstacle():
                parent.send(NotForked(obstacle))
                return parent
            pipes = Pipes.of_another(request.parent, request.descriptors)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # It is about execnet's thread.
                self._latest = os.fork()
        except OSError as error:
            parent.send(NotForked(f"the system refused ({error})"))
            return parent
        if not self._latest:
            self._start_afresh()
            pipes.send(str(os.getpid()).encode())
            return Connection(pipes)
        pipes.close()
        # Libraries that can cope with a fork have ended their threads for it, so only now do the others show.
        if self._has_other_threads():
            self._end_latest()
            parent.send(NotForked("a thread is running, of the tests' own or of a device's runtime"))
        else:
            parent.send(Forked())
        return parent

    def exit_fork(self) -> NoReturn:
        """Leave the end of the session to the template: it may remove what the next fork needs."""
        try:
            run_exit_handlers()
        finally:
            os._exit(0)

    def _end_latest(self) -> None:
        if self._latest:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._latest, signal.SIGKILL)
                os.waitpid(self._latest, 0)
        self._latest = None

    def _obstacle(self) -> str | None:
        """Name something that each fork would share with the last, where a fresh process has its own."""
        if sys.platform != "linux":
            return "this is not Linux"
        if self._ties:
            return self._ties[0]
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return "a child process is running"
        for link, status in _open_files():
            is_log = stat.S_ISREG(status.st_mode) and not link.lstat().st_mode & stat.S_IRUSR
            name = os.readlink(link)
            if (status.st_dev, status.st_ino) not in self._our_files and not is_log and name not in _STATELESS:
                return f"{name} is open"
        maps = Path("/proc/self/maps").read_bytes()
        if _SHARED_MEMORY.search(maps):
            return "memory is shared"
        for library in set(_OPENMP.findall(maps)):
            # A fork would wait for OpenMP's threads, which it lacks. They start again when they are needed.
            with suppress(OSError, AttributeError):
                ctypes.CDLL(os.fsdecode(library), os.RTLD_NOLOAD).omp_pause_resource_all(1)
        return None

    def _has_other_threads(self) -> bool:
        deadline = time.monotonic() + _THREAD_EXIT
        while _threads() - self._our_threads:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.001)
        return False

    def _start_afresh(self) -> None:
        self.is_fork = True
        os.setsid()
        forget_exit_handlers()
        # Without holes of its own in the heap, each fork would put the same object at the same address.
        luck = random.Random()
        blocks = [bytes(luck.randrange(2 ** luck.randrange(4, 13))) for _ in range(luck.randrange(1000, 2000))]
        self._clutter = luck.sample(blocks, len(blocks) // 2)


def _threads() -> set[str]:
    return {each.name for each in Path("/proc/self/task").glob("*")}


def _open_files() -> list[tuple[Path, os.stat_result]]:
    files = []
    for link in list(Path("/proc/self/fd").glob("*")):
        with suppress(OSError):  # One was the listing's own.
            files.append((link, link.stat()))
    return files
