"""The first code that a child runs. execnet sends it as source, so it stands alone."""

import atexit
import ctypes
import importlib.util
import os
import signal
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1


def start(channel: Any) -> None:
    os.setsid()  # Ctrl-C goes to the parent alone, which can then end this whole process group.
    if sys.platform == "linux":  # Die with the parent, even while stopped.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    atexit.register(os._exit, 0)  # It runs after every other handler, and saves a second of unloading torch.
    channel.send(os.getpid())
    job = channel.receive()

    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(job["cwd"])
    sys.path[:] = [job["cwd"]] * job["cwd_on_path"] + [entry for entry in sys.path if entry]
    sys.argv[:] = ["pytest", *job["args"]]

    # The invoking copy of the plugin, whatever this interpreter has installed.
    spec = importlib.util.spec_from_file_location("pytest_accelbench", job["package"])
    assert spec
    assert spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[spec.name])
        importlib.import_module(job["entry"]).main(channel, job)
    except Exception:
        sys.excepthook(*sys.exc_info())


if __name__ == "__channelexec__":
    start(globals()["channel"])
