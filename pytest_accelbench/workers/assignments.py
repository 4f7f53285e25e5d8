"""Where a test runs, as plain records."""

from collections.abc import Mapping
from dataclasses import dataclass, field

HOST = "cpu"  # As the backends name it. They need torch, and this does not.


@dataclass(frozen=True)
class WorkerKind:
    """A kind of child process. Tests of one kind share a child."""

    #: The id of the backend whose `spmd` tests it runs, or `None` for ordinary tests.
    spmd_on: str | None = None
    #: How many processes run each test together, if they are ranks.
    ranks: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Assignment:
    #: The child that the test needs whenever it does not run here.
    kind: WorkerKind = field(default_factory=WorkerKind)
    here: bool = True
    #: The hardware that its timed spans must have to themselves.
    timed: tuple[str, ...] = (HOST,)
    #: All the hardware that it may compute on.
    used: tuple[str, ...] = (HOST,)
    #: One process at a time can hold its device.
    exclusive: bool = False
