"""PyTorch benchmarks and metric assertions as pytest tests.

The names are imported on first use, so that loading the plugin does not import torch.
Child processes import the package before pytest, hence PYTEST_DONT_REWRITE.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .backends.base import Backend
    from .backends.determinism import register_deterministic_backend
    from .call.precision import Precision
    from .errors import AccelError, OutOfMemory
    from .execution.bench import AccelBench, Case
    from .metrics.assertions import AccelMetrics, Span
    from .metrics.sharding import assert_replicated, assert_sharded, shard
    from .results import Counts, Measurement

__all__ = [
    "AccelBench",
    "AccelError",
    "AccelMetrics",
    "Backend",
    "Case",
    "Counts",
    "Measurement",
    "OutOfMemory",
    "Precision",
    "Span",
    "assert_replicated",
    "assert_sharded",
    "register_deterministic_backend",
    "shard",
]

_HOMES = {
    "AccelBench": "execution.bench",
    "AccelError": "errors",
    "AccelMetrics": "metrics.assertions",
    "Backend": "backends.base",
    "Case": "execution.bench",
    "Counts": "results",
    "Measurement": "results",
    "OutOfMemory": "errors",
    "Precision": "call.precision",
    "Span": "metrics.assertions",
    "assert_replicated": "metrics.sharding",
    "assert_sharded": "metrics.sharding",
    "register_deterministic_backend": "backends.determinism",
    "shard": "metrics.sharding",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
