"""A run as every report sees it, read from pytest-benchmark's JSON. A live run takes the same way as a saved one."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from .._util.stats import median_interval
from ..errors import BadValue
from ..results import SCHEMA, Counts

#: Worst first.
VERDICTS = ("regressed", "inconclusive", "incomparable", "improved", "unchanged", "new", "removed")
Interval = tuple[float, float]


@dataclass(frozen=True)
class Judgement:
    """What the gate found. Changes are the working tree's time over the base's, minus one."""

    verdict: str
    reason: str
    base: str
    threshold: float | None
    change: float | None
    interval: Interval | None
    pairs: int
    accepted: bool
    fails: bool
    base_time: float | None
    head_time: float | None
    #: The change in each pair of processes.
    changes: tuple[float, ...]
    #: The counts that moved, and the operators that account for the time.
    details: tuple[str, ...]

    @property
    def label(self) -> str:
        return self.verdict + " (accepted)" * self.accepted


@dataclass(frozen=True)
class CaseResult:
    id: str
    gate: Judgement | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    median: float | None = None
    interval: Interval | None = None
    samples: tuple[float, ...] = ()
    quartiles: Interval | None = None
    speedup: float | None = None
    speedup_interval: Interval | None = None
    tflops: float | None = None
    gbps: float | None = None
    peak_memory: float | None = None
    compile_time: float | None = None
    counts: Mapping[str, float | None] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    inputs: str | None = None
    #: The hardware and software. Only `accelbench` rows have it.
    device: str | None = None

    @property
    def test(self) -> str:
        """The id up to its parameters or, without any, the file."""
        file, separator, name = self.id.partition("::")
        return file + separator + name.partition("[")[0] if "[" in name else file if name else ""

    @property
    def variant(self) -> str:
        """The rest of the id."""
        return self.id.removeprefix(self.test).removeprefix("::")

    @property
    def implementation(self) -> str:
        """Its key in a comparison."""
        _, separator, key = self.id.rpartition("]::")
        return key if separator and not key.endswith("]") else ""


@dataclass(frozen=True)
class Run:
    cases: tuple[CaseResult, ...]
    #: Its file, if it was saved.
    source: str = ""
    #: What tells it from the runs beside it.
    name: str = ""
    #: When and where it was measured.
    notes: tuple[str, ...] = ()
    #: What went wrong besides the verdicts.
    problems: tuple[str, ...] = ()
    #: `None` if the file does not say.
    passed: bool | None = None

    @property
    def measured(self) -> list[CaseResult]:
        return [case for case in self.cases if case.median is not None]

    @property
    def judged(self) -> list[tuple[CaseResult, Judgement]]:
        """The gate's verdicts, worst first."""
        found = [(case, case.gate) for case in self.cases if case.gate]
        return sorted(found, key=lambda it: (not it[1].fails, VERDICTS.index(it[1].verdict), -(it[1].change or 0)))

    @property
    def tally(self) -> str:
        verdicts = Counter(gate.label for _, gate in self.judged)
        count = len(self.measured)
        return ", ".join(f"{n} {label}" for label, n in verdicts.items()) or f"{count} benchmark{'s' * (count != 1)}"

    @property
    def headline(self) -> str:
        return self.tally if self.passed is None else f"{'Passed' if self.passed else 'Failed'}: {self.tally}"


class _Fields:
    """A JSON object whose values are checked as they are read. One that is absent or null reads as `None`."""

    def __init__(self, values: object, where: str) -> None:
        if not isinstance(values, dict):
            raise BadValue(f"is damaged: {where} is not an object")
        self.values: dict[str, Any] = values
        self._where = where

    def damaged(self, key: str) -> BadValue:
        found = f"cannot be {self.values[key]!r:.60}" if key in self.values else "is missing"
        return BadValue(f"is damaged: {key} in {self._where} {found}")

    def get(self, key: str, kind: type, *, required: bool = False) -> Any:
        value = self.values.get(key)
        if not (_fits(value, kind) or (value is None and not required)):
            raise self.damaged(key)
        return value

    def amount(self, key: str, *, required: bool = False) -> float | None:
        value: float | None = self.get(key, float, required=required)
        if value is not None and value < 0:
            raise self.damaged(key)
        return value

    def several(self, key: str, kind: type) -> tuple[Any, ...]:
        values = tuple(self.get(key, list) or ())
        if not all(_fits(value, kind) for value in values):
            raise self.damaged(key)
        return values

    def interval(self, key: str) -> Interval | None:
        ends = self.several(key, float)
        if ends and (len(ends) != 2 or ends[0] > ends[1]):
            raise self.damaged(key)
        return (ends[0], ends[1]) if ends else None

    def inner(self, key: str) -> "_Fields":
        return _Fields(self.get(key, dict) or {}, self._where)

    def ours(self) -> "_Fields":
        inner = self.inner("accelbench")
        if inner.values and (schema := inner.get("schema", int, required=True)) > SCHEMA:
            raise BadValue(f"has schema {schema}, and this version reads up to {SCHEMA}. Upgrade pytest-accelbench")
        return inner


def _fits(value: Any, kind: type) -> bool:
    if kind is float:  # The bound also keeps out NaN and infinity.
        return isinstance(value, int | float) and abs(value) < 1e30
    return type(value) is kind


def _judgement(gate: _Fields) -> Judgement:
    if (verdict := gate.get("verdict", str)) not in VERDICTS:
        raise gate.damaged("verdict")
    accepted = bool(gate.get("accepted", bool))
    return Judgement(
        verdict=verdict,
        reason=gate.get("reason", str) or "",
        base=gate.get("base", str) or "",
        threshold=gate.amount("threshold"),
        change=gate.get("change", float),
        interval=gate.interval("interval"),
        pairs=gate.get("pairs", int) or 0,
        accepted=accepted,
        fails=gate.get("fails", bool) or (verdict == "regressed" and not accepted),
        base_time=gate.amount("base_time"),
        head_time=gate.amount("head_time"),
        changes=gate.several("changes", float),
        details=gate.several("details", str),
    )


def _device(ours: _Fields) -> str:
    name = ours.get("device", str, required=True) + " (emulated)" * bool(ours.get("emulated", bool))
    versions = ", ".join(f"{package} {version}" for package, version in ours.inner("versions").values.items())
    return f"{name}: {ours.get('device_name', str) or 'unknown'}; {versions}"


def read_case(entry: object, where: str = "an entry") -> CaseResult:
    name = _Fields(entry, where).get("fullname", str, required=True)
    row = _Fields(entry, name)
    ours, stats = row.inner("extra_info").ours(), row.inner("stats")
    samples, gate, first, third = stats.several("data", float), ours.inner("gate"), *map(stats.amount, ("q1", "q3"))
    is_ours = "median" in ours.values
    compile_time = ours.amount("compile_time")
    warnings = {
        "over budget": ours.get("budget", str) == "exceeded",
        "compile cached": is_ours and compile_time is None,
    }
    return CaseResult(
        id=name,
        gate=_judgement(gate) if gate.values else None,
        params=row.inner("params").values,
        median=stats.amount("median", required=True),
        interval=ours.interval("interval") or (median_interval(samples) if len(samples) > 1 else None),
        samples=samples,
        quartiles=None if first is None or third is None else (first, third),
        speedup=ours.amount("speedup"),
        speedup_interval=ours.interval("speedup_interval"),
        tflops=ours.amount("tflops"),
        gbps=ours.amount("gbps"),
        peak_memory=ours.amount("peak_memory"),
        compile_time=compile_time,
        counts={count: ours.inner("counts").amount(count) for count in Counts()},
        warnings=(*(text for text, applies in warnings.items() if applies), *ours.several("flags", str)),
        inputs=ours.get("inputs", str),
        device=_device(ours) if is_ours else None,
    )


def _origin(top: _Fields) -> str:
    parts, commit = [], top.inner("commit_info").values
    with suppress(ValueError):
        parts.append(f"{datetime.fromisoformat(str(top.values.get('datetime'))):%Y-%m-%d %H:%M %Z}".strip())
    if commit.get("id") not in (None, "unversioned", "unknown"):
        parts.append(f"commit {commit['id']!s:.10}{' with changes' * bool(commit.get('dirty'))}")
    return ", ".join(parts)


def read_run(document: Mapping[str, Any], source: str = "") -> Run:
    """Raise `BadValue`, with the rest of a sentence about the file, if it cannot be read whole."""
    top = _Fields(document, "the file")
    ours = top.ours()
    cases = [read_case(entry, f"entry {n}") for n, entry in enumerate(top.get("benchmarks", list, required=True), 1)]
    verdicts = ours.inner("verdicts").values
    cases += [CaseResult(name, _judgement(_Fields(gate, name))) for name, gate in verdicts.items()]
    processor = top.inner("machine_info").inner("cpu").values.get("brand_raw")
    devices = dict.fromkeys(case.device for case in cases if case.device) or [str(processor or "")]
    bases = dict.fromkeys(f"base: {case.gate.base}" for case in cases if case.gate)
    return Run(
        cases=tuple(cases),
        source=source,
        notes=tuple(filter(None, [_origin(top), *devices, *bases])),
        problems=ours.several("problems", str),
        passed=False if any(case.gate and case.gate.fails for case in cases) else ours.get("passed", bool),
    )
