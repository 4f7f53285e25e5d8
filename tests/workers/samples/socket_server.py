"""A script that serves one xdist worker on a loopback port, which it prints."""

import os
import socket

import execnet.gateway_base
from execnet.script import socketserver

socketserver.execmodel = execnet.gateway_base.get_execmodel(
    "main_thread_only" if execnet.__version__ >= "2.1" else "thread"
)
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
os.dup2(2, 1)
socketserver.exec_from_one_connection(listener)
