"""The versions that a bug report needs. This imports none of the packages."""

import platform
from contextlib import suppress
from importlib import metadata

_PACKAGES = (
    *("pytest-accelbench", "pytest", "pytest-benchmark", "pytest-xdist"),
    *("torch", "torch_xla", "libtpu", "torch_tpu", "triton"),
)


def installed() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
