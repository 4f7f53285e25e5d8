"""The first code that a child runs. execnet sends it as source, so it stands alone."""

import atexit
import importlib.util
import os
import signal
import sys
from typing import Any


def start(channel: Any) -> None:
    os.setsid()  # Ctrl-C goes to the parent alone, which then interrupts this whole process group.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A parent in the background passes on that it is ignored.
    atexit.register(os._exit, 0)  # It runs after every other handler, and saves a second of unloading torch.
    channel.send(os.getpid())
    package, log_file, cwd, cwd_on_path = channel.receive()

    log = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(cwd)
    sys.path[:] = [entry for entry in sys.path if entry]
    if cwd_on_path:
        sys.path.insert(0, cwd)

    # The invoking copy of the plugin, whatever this interpreter has installed.
    spec = importlib.util.spec_from_file_location("pytest_accelbench", package)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[spec.name])
        importlib.import_module("pytest_accelbench.workers.remote").main(channel)
    except Exception:
        sys.excepthook(*sys.exc_info())


if __name__ == "__channelexec__":
    start(globals()["channel"])
