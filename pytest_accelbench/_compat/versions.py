"""Which torch is installed, found without importing it."""

import re
from functools import cache
from importlib.util import find_spec

OLDEST_TORCH = (2, 6)


@cache
def _torch_version() -> str | None:
    from importlib import metadata

    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:  # A build that is used from its source tree.
        return None


def torch_problem() -> str | None:
    """Say why the plugin cannot use this environment's torch, if it cannot."""
    if not find_spec("torch"):
        return "accelbench's fixtures, markers and --accel need PyTorch: pip install torch"
    if not (installed := _torch_version()):
        return None
    if tuple(int(part) for part in re.findall(r"\d+", installed)[:2]) >= OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, OLDEST_TORCH))
    return (
        f"accelbench needs torch {oldest} or newer, and this is torch {installed}: pip install 'torch>={oldest}'. "
        "The gate on plain benchmark tests works with any torch."
    )
