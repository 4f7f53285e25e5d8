"""A GPU's clock, through nvidia-ml-py if that is installed. Nothing here changes a setting."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..work import Clock

# NVML's bits for what holds a clock down against the user's will. An idle GPU and a locked clock are not among them.
_CAUSES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20 | 0x40: "temperature", 0x80: "power brake"}
# A busy GPU touches its power cap all the time. Above this share of its top clock, that does not count.
_FULL_SPEED = 0.95


def clock_reader(uuid: str) -> Callable[[], Clock | None] | None:
    """Return `None` without the package, the driver's library, or a GPU that tells its clock."""
    try:
        nvml: Any = importlib.import_module("pynvml")
    except ImportError:
        return None
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.removeprefix('GPU-')}")
        return partial(_read, nvml, handle, nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM))
    return None


def _read(nvml: Any, handle: object, top: int) -> Clock | None:
    try:
        mhz = nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)
    except nvml.NVMLError:
        return None
    bits = _reasons(nvml, handle) if mhz < _FULL_SPEED * top else 0
    return Clock(mhz, tuple(cause for mask, cause in _CAUSES.items() if bits & mask))


def _reasons(nvml: Any, handle: object) -> int:
    for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
        with suppress(nvml.NVMLError, AttributeError):  # An older driver or package has only the second.
            return int(getattr(nvml, name)(handle))
    return 0
