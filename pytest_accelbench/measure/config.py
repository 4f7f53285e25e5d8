"""The settings that every stage of a measurement shares."""

from dataclasses import dataclass

from ..call.mode import Mode
from ..state.placing import Placer
from .compile.compiler import Compiler
from .timing.sampling import Coordination, SamplingConfig


@dataclass(frozen=True)
class MeasureConfig:
    """How a case is measured."""

    mode: Mode
    compiler: Compiler
    #: The name of one of the backend's timers.
    timer: str
    sampling: SamplingConfig
    coordination: Coordination
    deterministic: bool = False
    #: These four are what the test declared with `using()`.
    flops: int | None = None
    bytes: int | None = None
    items: float | None = None
    unit: str | None = None

    def placer(self) -> Placer:
        """Return a new placer for the case's device and dtype."""
        backend = self.mode.backend
        return Placer(backend.device, self.mode.precision.cast_dtype, lazy=backend.lazy)
