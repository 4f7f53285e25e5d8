"""What the gate and its two sides say to each other, beyond what any child does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..measure.sampling import Facts
from ..workers.assignments import Assignment
from ..workers.messages import Collected, Finished, Message


@dataclass(frozen=True)
class GatedTest:
    nodeid: str
    assignment: Assignment = field(default_factory=Assignment)
    #: The test's own, if it has one.
    threshold: float | None = None


@dataclass(frozen=True)
class Strays:
    """Modules that a side did not load from its own tree. Each maps a name to a file."""

    #: From another tree.
    foreign: Mapping[str, str] = field(default_factory=dict)
    #: The project's packages, from outside every tree.
    installed: Mapping[str, str] = field(default_factory=dict)


# From a side.


@dataclass(frozen=True)
class SideCollected(Collected):
    benchmarks: Sequence[GatedTest] = ()
    strays: Strays = field(default_factory=Strays)


@dataclass(frozen=True)
class SideFinished(Finished):
    strays: Strays = field(default_factory=Strays)


@dataclass(frozen=True)
class AtBenchmark(Message):
    """The test has reached its benchmark, and waits for the requests below."""

    #: By key: the name of an implementation, or "" for a test's only call.
    facts: Mapping[str, Facts]


# Requests to a waiting side, each followed by its answer.


@dataclass(frozen=True)
class Calibrate(Message):
    key: str


@dataclass(frozen=True)
class Calibrated(Message):
    #: How many calls make a sample, and about how long one call takes.
    calls: int
    seconds: float


@dataclass(frozen=True)
class Reallocate(Message):
    key: str


class Reallocated(Message):
    pass


@dataclass(frozen=True)
class TimeSlice(Message):
    key: str
    calls: int
    samples: int
    core: int


@dataclass(frozen=True)
class SliceTimed(Message):
    seconds: float


@dataclass(frozen=True)
class Profile(Message):
    key: str


@dataclass(frozen=True)
class Profiled(Message):
    #: The seconds that one call spends in each operator.
    operators: Mapping[str, float]


@dataclass(frozen=True)
class Continue(Message):
    """Leave the benchmark and run the rest of the test."""

    #: Measure in full whatever was not timed in slices, because this run's rows are the ones reported.
    sample_the_rest: bool
