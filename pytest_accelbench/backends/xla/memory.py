"""The memory that a compiled program takes, from the compiler's report of the buffers that it has assigned."""

import re
from pathlib import Path

_ALLOCATION = re.compile(r"^allocation \d+: size (\d+)(.*):$", re.MULTILINE)
# An input is there already, and so is an output that overwrites one. Constants come with the program, thread-local
# values are on a stack, a colour is another memory than the device's own, and a tuple only points at the outputs.
_NOT_NEW = re.compile(r", (parameter \d|constant|thread-local|color [1-9]|output shape is \|\()")


def allocated_by(program: Path) -> int | None:
    """Return the bytes that one run of a dumped program allocates on each device: outputs and temporaries."""
    try:
        report = program.with_name(f"{program.stem}-buffer-assignment.txt").read_text(errors="replace")
    except OSError:
        return None
    allocations = [(int(size), kind) for size, kind in _ALLOCATION.findall(report)]
    total = re.search(r"^Total bytes used: (\d+)", report, re.MULTILINE)
    if not total or int(total[1]) != sum(size for size, _ in allocations):  # It is in a form that we do not know.
        return None
    return sum(size for size, kind in allocations if not _NOT_NEW.search(kind))
