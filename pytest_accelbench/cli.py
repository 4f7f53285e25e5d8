"""The `accelbench` command: wiring only."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from ._util.units import format_bytes
from .errors import BadValue
from .report import files, saved, summary


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="accelbench", description="Reports and checks for pytest-accelbench.")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Show saved runs, several side by side."
    report = commands.add_parser("report", help=about, description=about)
    report.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help=f"From --benchmark-json or --benchmark-save, of up to {format_bytes(saved.SIZE_LIMIT)}.",
    )
    report.add_argument(
        *("-o", "--output", "--accel-report"),
        action="append",
        default=[],
        metavar="PATH",
        help="Write a .md, .csv, .json or .html report. It may be repeated.",
    )
    report.add_argument("-v", "--verbose", action="store_true", help="Show a gated run's figures too.")
    about = "Say what can be measured here, what is mismatched, and how noisy the machine is."
    commands.add_parser("doctor", help=about, description=about)
    return parser


def _report(sources: Sequence[str], outputs: Sequence[str], *, verbose: bool) -> None:
    for output in outputs:
        files.check(output, taken=sources)
    runs = saved.load(sources)
    for output in outputs:
        files.write(output, runs)
    lines = [*(line.text for line in summary.of_saved(runs, verbose=verbose)), *(f"report: {it}" for it in outputs)]
    try:
        print("\n".join(lines), flush=True)
    except BrokenPipeError:  # As under `head`. Python would flush, and complain, again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.command == "doctor":
        from .doctor.checkup import check_up

        return 0 if check_up() else 1
    try:
        _report(args.files, args.output, verbose=args.verbose)
    except BadValue as error:
        print("\n".join(f"accelbench: {line}" for line in str(error).splitlines()), file=sys.stderr)
        return 2
    return 0
