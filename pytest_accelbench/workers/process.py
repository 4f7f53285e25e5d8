"""One child process: starting it, signalling it, and finding out how it ended."""

import os
import shlex
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import execnet

from .._util import patching
from .._util.reaper import reaped
from . import bootstrap
from .messages import Lost

_PACKAGE = str(Path(__file__).parents[1] / "__init__.py")
_STARTING = threading.Lock()


class Process:
    def __init__(
        self, gateways: Any, python: str, environment: Mapping[str, str], cwd: Path, log: Path, *, cwd_on_path: bool
    ) -> None:
        spec = execnet.XSpec("popen")
        spec.python = shlex.quote(python)
        # The allocator and OpenMP read their variables before any Python code could set them.
        with _STARTING, patching.environment(dict.fromkeys(os.environ) | dict(environment)):
            self.channel = gateways.makegateway(spec).remote_exec(bootstrap)
        self._pid: int = self.channel.receive()
        self._reaper = ExitStack()
        self._reaper.enter_context(reaped(self._pid))
        self._log = log
        self._log_mark = 0
        self._exit_code: int | None = None
        self.channel.send((_PACKAGE, str(log), str(cwd), cwd_on_path))

    def send(self, data: bytes) -> None:
        self.channel.send(data)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, number)

    def kill(self) -> None:
        """End the process, and all that it started."""
        self._reaper.close()

    def has_ended(self, patience: float = 0.0) -> bool:
        deadline = time.monotonic() + patience
        while self._exit_code is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # A wrapper script is its parent.
                break
            if pid:
                self._exit_code = os.waitstatus_to_exitcode(status)
            elif time.monotonic() >= deadline:
                break
            else:
                time.sleep(0.005)
        return self._exit_code is not None

    def mark_log(self) -> None:
        """Leave what it has printed so far out of its last words."""
        self._log_mark = self._log.stat().st_size

    def loss(self) -> Lost:
        """Describe a process whose channel has closed."""
        self.has_ended(patience=1.0)
        code = self._exit_code
        if code is None:
            how = "stopped early"
        elif code < 0:
            how = f"died from {next((each.name for each in signal.Signals if each == -code), f'signal {-code}')}"
        else:
            how = f"exited with status {code}"
        return Lost(how + self._last_words(), gone=True, killed=code == -signal.SIGKILL)

    def _last_words(self) -> str:
        text = self._log.read_bytes()[self._log_mark :].decode(errors="replace") if self._log.exists() else ""
        # A fault dump has the innermost frame first, and ends with a list of every extension module.
        start = text.find("Fatal Python error")
        lines = text[start:].splitlines()[:16] if start >= 0 else text.strip().splitlines()[-25:]
        return "".join(f"\n  {line}" for line in lines if not line.startswith("Extension modules"))
