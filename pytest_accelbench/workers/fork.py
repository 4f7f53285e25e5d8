"""The parent's end of one fork of a child."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from .._util.reaper import reaped
from .messages import ForkWanted, Lost
from .pipes import Pipes


class Fork:
    def __init__(self, preload: Sequence[str]) -> None:
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
        self._pipes = Pipes(ours_in, ours_out)
        self._theirs: Pipes | None = Pipes(theirs_in, theirs_out)
        #: What to send the fork server.
        self.request = ForkWanted(os.getpid(), (theirs_in, theirs_out), preload)
        self._pid = 0
        self._stack = ExitStack()

    def attach(self, deliver: Callable[[bytes | None], None], timeout: float) -> None:
        """Call this once the fork server has forked. `deliver` gets each message, and `None` after the last."""
        self._let_go()
        if not self._pipes.speaks_within(timeout):
            raise TimeoutError
        self._pid = int(self._pipes.receive())
        self._stack.enter_context(reaped(self._pid))

        def listen() -> None:
            with suppress(EOFError, OSError):
                while True:
                    deliver(self._pipes.receive())
            deliver(None)

        threading.Thread(target=listen, daemon=True).start()

    def _let_go(self) -> None:
        if self._theirs:
            self._theirs.close()
        self._theirs = None

    def send(self, data: bytes) -> None:
        self._pipes.send(data)

    def signal(self, number: int) -> None:
        if self._pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, number)

    def kill(self) -> None:
        """End the fork, and all that it started. The pipes close once its listener has let go of them."""
        self._let_go()
        self._stack.close()

    def has_ended(self, patience: float = 0.0) -> bool:
        deadline = time.monotonic() + patience
        with suppress(OSError):
            while Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z":
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
        return True

    def mark_log(self) -> None:
        pass

    def loss(self) -> Lost:
        # No more is needed: a test that goes wrong in a fork is run again in a fresh process.
        return Lost("stopped early", gone=True)
