"""End a process group when this process ends, even by SIGKILL, and even if the group is stopped."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def reaped(group: int) -> Iterator[None]:
    """Kill the group on leaving. If we never get to leave, a shell does it, once its pipe from us has closed."""
    command = ["/bin/sh", "-c", 'read line; kill -s KILL -- "-$0"', str(group)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as shell:
        try:
            yield
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
            shell.kill()
