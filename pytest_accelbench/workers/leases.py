"""Host-wide locks on devices: shared while a test computes, exclusive while it is timed.

They are file locks, so the system frees those of a process that dies.
"""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .._util import patching
from .terminal import say

if TYPE_CHECKING:
    from ..backends.base import Backend

#: Set while a lease is held. A process started meanwhile works under it, and would deadlock taking its own.
INHERITED = "ACCELBENCH_LEASE"
_PATIENCE = 0.02  # Seconds between attempts, at most.


class Lease:
    def __init__(self, announce: Callable[[str], None], after: float) -> None:
        self._announce = announce
        self._after = after
        self._inherited = INHERITED in os.environ
        self._holding: tuple[bool, list[str]] | None = None
        self._held = ExitStack()
        self._locks: dict[str, tuple[Any, Any]] = {}

    def inherit(self) -> None:
        """Leave the locks to another process that works in step with this one."""
        self._inherited = True

    def shared(self, resources: Iterable[str]) -> AbstractContextManager[None]:
        return self._hold(False, resources)

    def alone(self, resources: Iterable[str]) -> AbstractContextManager[None]:
        return self._hold(True, resources)

    @contextmanager
    def _hold(self, exclusive: bool, resources: Iterable[str]) -> Iterator[None]:
        before = self._holding
        if self._inherited or (before and before[0]):
            yield
            return
        try:
            self._switch((exclusive, sorted(set(resources))))
            with patching.environment({INHERITED: "1"}):
                yield
        except KeyboardInterrupt:
            before = None  # Do not queue for a lock on the way out.
            raise
        finally:
            self._switch(before)

    def _switch(self, wanted: tuple[bool, list[str]] | None) -> None:
        # Holding nothing while starting to wait, and taking locks in one order, rules out a deadlock.
        self._held.close()
        self._holding = wanted
        exclusive, resources = wanted or (False, [])
        for resource in resources:
            turnstile, lock = self._locks_of(resource)
            what = "is using it" if exclusive else "is timing on it"
            waiting = f"accelbench: waiting for {resource}: another pytest process on this host {what}"
            # Whoever waits holds the turnstile, so a stream of shared holds cannot starve a timed span.
            self._wait(partial(turnstile.acquire, poll_interval=_PATIENCE / 4), waiting)
            try:
                self._wait(lock.acquire_write if exclusive else lock.acquire_read, waiting)
                self._held.callback(lock.release)
            finally:
                turnstile.release()

    def _wait(self, acquire: Callable[..., object], message: str | None) -> None:
        started = time.monotonic()
        while True:
            with suppress(TimeoutError):
                acquire(timeout=_PATIENCE)
                return
            if message and time.monotonic() - started > self._after:
                self._announce(message)
                message = None

    def _locks_of(self, resource: str) -> tuple[Any, Any]:
        import filelock

        if resource not in self._locks:
            turnstile = filelock.FileLock(self._file(resource, "turn"), mode=0o666)
            self._locks[resource] = (
                turnstile,
                filelock.ReadWriteLock(self._file(resource, "db"), is_singleton=False),
            )
        return self._locks[resource]

    @contextmanager
    def device(self, backend: "Backend") -> Iterator[int]:
        """Claim the least busy of a backend's devices, and yield its index."""
        import filelock

        for layer in count():
            if layer and backend.exclusive:
                raise pytest.UsageError(
                    f"Each xdist worker needs a {backend.id} chip of its own, and all {backend.count()} are taken. "
                    "Use -n auto, and let other runs on this host finish."
                )
            for index in range(backend.count()):
                claim = filelock.FileLock(self._file(backend.resource(index), f"worker{layer}"), mode=0o666)
                try:
                    claim.acquire(blocking=False)
                except TimeoutError:
                    continue
                try:
                    yield index
                finally:
                    claim.release()
                return

    @cached_property
    def _directory(self) -> Path:
        # Not TMPDIR, which differs between users and jobs.
        shared = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
        return Path(os.environ.get("ACCELBENCH_LOCK_DIR") or shared / "pytest-accelbench-locks")

    def _file(self, resource: str, suffix: str) -> Path:
        path = self._directory / f"{re.sub(r'[^A-Za-z0-9-]', '_', resource)}.{suffix}"
        try:
            with suppress(FileExistsError):
                self._directory.mkdir(parents=True)
                self._directory.chmod(0o777)  # Other users' runs take the same locks.
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                path.chmod(0o666)
            if not os.access(path, os.W_OK):
                raise PermissionError("it is not writable")
        except OSError as error:
            pytest.exit(f"The lock file {path} cannot be used ({error}). Set ACCELBENCH_LOCK_DIR.", returncode=4)
        return path

    def close(self) -> None:
        self._held.close()
        for _, lock in self._locks.values():
            lock.close()


_LEASE = pytest.StashKey[Lease]()


def lease_of(config: pytest.Config) -> Lease:
    if _LEASE not in config.stash:
        # Workers of one run wait for each other's compiles all the time, which is not worth a line.
        config.stash[_LEASE] = Lease(partial(say, config), after=60.0 if hasattr(config, "workerinput") else 1.0)
        config.add_cleanup(config.stash[_LEASE].close)
    return config.stash[_LEASE]
