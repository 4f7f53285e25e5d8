"""Notice a test that uses torch_xla by itself, in a case on another device."""

import sys


class StrayUse:
    """Watches from when it is made. It neither imports torch_xla nor starts its runtime."""

    def __init__(self) -> None:
        self._before = _activity(mark=True)

    def has_happened(self) -> bool:
        return _activity(mark=False) != self._before


def _activity(*, mark: bool) -> object:
    if not sys.modules.get("torch_xla"):
        return None
    try:
        from . import runtime
    except ImportError:  # It is a project's stand-in for the package.
        return None
    return runtime.activity(mark=mark)
