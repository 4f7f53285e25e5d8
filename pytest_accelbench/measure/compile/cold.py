"""Compile from empty caches, and leave the user's own as they are."""

import atexit
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from ..._compat import inductor
from ..._compat.dynamo import reset_dynamo, uses_dynamo
from ..._util import patching
from .compiler import Compiler

#: The backends that have compiled something from empty caches in this process.
_started: set[str] = set()


@contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="accelbench-cold-", ignore_cleanup_errors=True) as folder:
        places = {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": str(Path(folder, "triton"))}
        with patching.environment(places), inductor.memory_caches_cleared():
            if uses_dynamo():
                with inductor.headers_kept_in(_own_headers()):
                    yield
            else:
                yield


@cache
def _own_headers() -> Path:
    """Return a folder for precompiled C++ headers. Inductor remembers their paths, so it lasts as the process does.

    They are the same for every model and take seconds to build, so it starts with links to those that the user has.
    """
    own = Path(tempfile.mkdtemp(prefix="accelbench-headers-"))
    atexit.register(shutil.rmtree, own, ignore_errors=True)  # A finalizer would not run in a forked process.
    with suppress(OSError):
        for header in inductor.precompiled_headers():
            link = own / header.parent.name / header.name
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(header)
    return own


def start_compiler(compiler: Compiler, device: torch.device) -> None:
    """Pay the one-time cost of a process's first compile now, so that it is in no case's compile time."""
    if compiler.backend == "inductor":
        _compile_something("inductor", device)
    elif not compiler.is_eager:  # Not the case's own backend, which may count its calls or keep what it compiles.
        _compile_something("aot_eager", torch.device("cpu"))


@cache
def _compile_something(backend: str, device: torch.device) -> None:
    compiled = torch.compile(lambda x: (x @ x).sin().sum(), backend=backend)
    with empty_caches(), torch.enable_grad(), suppress(RuntimeError):  # The case itself will say what is wrong.
        compiled(torch.ones(16, 16, device=device, requires_grad=True))
    reset_dynamo()
    _started.add(backend)


def note_started(backends: Collection[str]) -> bool:
    """Record that these backends have compiled, and tell whether that included the one-time cost of any of them."""
    is_first = not _started.issuperset(backends)
    _started.update(backends)
    return is_first
