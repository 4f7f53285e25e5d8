"""Load a file as a fork server does, and print why the server then does not fork."""

import runpy
import sys
from types import SimpleNamespace

from pytest_accelbench.workers.forkserver import ForkServer

server = ForkServer()
server.adopt_open_files()
loaded = runpy.run_path(sys.argv[1])
server.has_loaded()
server.fork(SimpleNamespace(send=lambda answer: print(answer.reason)), None)
