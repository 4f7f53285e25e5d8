"""What the plugin prints."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import pytest

from ..units import format_bytes, format_time


def say(config: pytest.Config, line: str) -> None:
    """Print a line now, even in the middle of a test or from an xdist worker."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        if reporter and not hasattr(config, "workerinput"):
            reporter.write_line(line)
            reporter.flush()
        else:
            print(line, file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align rows under the first, leaving out the columns that are empty below it."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
    ]


def figures_table(entries: Iterable[tuple[str, dict[str, Any]]]) -> list[str]:
    header = ("case", "median", "interval", "compile", "peak memory", "TFLOP/s", "GB/s", "speedup", "notes")
    return table([header, *(_cells(name, figures) for name, figures in entries)])


def _cells(name: str, figures: dict[str, Any]) -> tuple[str, ...]:
    median, (low, high) = figures["median"], figures["interval"]
    compile_time, memory, speedup = figures["compile_time"], figures["peak_memory"], figures["speedup"]
    return (
        name,
        format_time(median),
        f"{low / median - 1:+.1%} {high / median - 1:+.1%}",
        "unknown" if compile_time is None else format_time(compile_time) if compile_time else "",
        "" if memory is None else format_bytes(memory),
        *(f"{rate:.3g}" if rate else "" for rate in (figures["tflops"], figures["gbps"])),
        "{:.2f}x ({:.2f} to {:.2f})".format(speedup, *figures["speedup_interval"]) if speedup else "",
        ", ".join([*figures["flags"], *["over budget"] * (figures["budget"] == "exceeded")]),
    )
