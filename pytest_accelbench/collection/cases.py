"""A test becomes one case for each device, mode, precision, compile backend and thread count."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TypeVar

import pytest

from .._compat.pytest import is_given_directly, parametrize_in_front, uses_our
from ..backends.base import Backend
from ..call.precision import resolve as resolve_precision
from ..errors import BadValue
from ..measure.compile.compiler import Compiler
from ..options import FIXTURES, MODES, Options, options_of
from ..results import INDUCTOR_MODES
from . import markers
from .devices import Choice, devices_of
from .markers import Marks
from .ownership import ownership_of

CASE = "_accel_case"
T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class CaseSpec:
    """A case as collection knows it."""

    #: `None` until a `device` fixture of the user's has run, and with it `precision` and `compile` unresolved.
    backend: Backend | None
    mode: str
    precision: str
    compile: str
    marks: Marks
    id: str = ""
    skip: str | None = None
    #: `None` leaves torch's thread count as it is.
    threads: int | None = None

    def __repr__(self) -> str:
        return self.id

    def is_deterministic(self, options: Options) -> bool:
        return options.deterministic if self.marks.deterministic is None else self.marks.deterministic


SPEC = pytest.StashKey[CaseSpec]()


def resolve_compiler(name: str, backend: Backend) -> str:
    return backend.default_compiler if name == "default" else name


def has_own_device(owner: pytest.Metafunc | pytest.Item) -> bool:
    """Tell whether the test's `device` is its own and matters to us."""
    ours = any(uses_our(owner, name) for name in FIXTURES if name != "device")
    return ours and "device" in getattr(owner, "fixturenames", ()) and not uses_our(owner, "device")


class Cases:
    def __init__(self, config: pytest.Config) -> None:
        self._options = options_of(config)
        self._devices = devices_of(config)
        # They are raised together after collection, as one usage error.
        self._problems: dict[str, None] = {}

    def generate(self, metafunc: pytest.Metafunc) -> None:
        if not any(uses_our(metafunc, name) for name in FIXTURES):
            return
        try:
            parametrize_in_front(metafunc, CASE, partial(self._parameters, metafunc))
        except BadValue as error:
            self._problems[str(error)] = None

    def _parameters(
        self, metafunc: pytest.Metafunc, params: Mapping[str, object], on_params: Sequence[pytest.Mark]
    ) -> dict[str, CaseSpec]:
        marks = self._marks(metafunc.definition, on_params)
        measures = uses_our(metafunc, "accelbench")
        shown = {
            "mode": measures or len(marks.mode) > 1,
            "precision": measures or uses_our(metafunc, "precision"),
            "compile": measures,
        }
        given = "device" in params and is_given_directly(metafunc, "device")
        choices: Sequence[Choice | None]
        if given:
            choices = [self._named_by_test(str(params["device"]))]
        elif has_own_device(metafunc):
            choices = [None]
        else:
            shown["device"], choices = True, self._allowed(marks)
        return {spec.id: spec for choice in choices for spec in self._expand(choice, marks, shown)}

    def _named_by_test(self, name: str) -> Choice | None:
        """Return the device that a test's own parameter names. An unknown or absent one is the test's to skip."""
        try:
            backend = self._devices.registry.find(name)
        except BadValue:
            return None
        return None if backend.missing() else Choice(backend)

    def _allowed(self, marks: Marks) -> list[Choice]:
        selected = self._devices.selected
        if not marks.device or "auto" in marks.device:
            return selected
        allowed = [each for each in selected if any(map(each.backend.answers_to, marks.device))]
        if allowed:
            return allowed
        why = f"the test is for {', '.join(marks.device)}; pass --accel={marks.device[0]} to run it"
        try:
            return [Choice(self._devices.registry.find(marks.device[0]), why)]
        except BadValue:
            return [Choice(Backend(marks.device[0]), why)]

    def _expand(self, choice: Choice | None, marks: Marks, shown: Mapping[str, bool]) -> Iterator[CaseSpec]:
        backend, absent = choice or (None, None)
        known = backend if backend and backend.name in self._devices.registry.names() else None
        if backend and marks.timer and marks.timer not in backend.timers and shown["compile"]:
            absent = absent or f"{backend.id} has no {marks.timer} timer"
        for mode in marks.mode or ("fwd",):
            precisions = _axis(
                "precision",
                marks.precision.get(mode, ()),
                self._options.precision if shown["precision"] else (),
                "auto",
                lambda name, mode=mode: resolve_precision(name, mode, known) if known else name,  # type: ignore[misc]
            )
            compilers = _axis(
                "compile",
                marks.compile,
                self._options.compile if shown["compile"] else (),
                "eager",
                lambda name: resolve_compiler(name, backend) if backend else name,
            )
            flagged = self._options.threads if shown["compile"] else ()
            counts: list[tuple[int | None, str | None]] = _axis("threads", marks.threads, flagged, None, lambda n: n)
            for (precision, no_precision), (compiler, no_compiler), (threads, no_threads) in product(
                precisions, compilers, counts
            ):
                values = {"device": backend and backend.id, "mode": mode, "precision": precision, "compile": compiler}
                parts = [str(value) for axis, value in values.items() if shown.get(axis)]
                id_ = "-".join([*parts, f"t{threads}"] if threads else parts)
                skip = absent or no_precision or no_compiler or no_threads or _lacks_mode(backend, compiler)
                yield CaseSpec(backend, mode, precision, compiler, marks, id_, skip, threads)

    def _marks(self, node: pytest.Item, on_params: Sequence[pytest.Mark] = ()) -> Marks:
        try:
            marks = markers.read(node, on_params)
            for name in marks.device:
                self._devices.check_marked(name)
        except BadValue as error:
            raise BadValue(f"{node.nodeid}: {error}") from None
        return marks

    def single(self, item: pytest.Item) -> CaseSpec:
        """Return the one case of a test that is not parametrized: a unittest, or one with only markers."""
        marks = self._marks(item)
        choice = None if has_own_device(item) else min(self._allowed(marks), key=lambda each: bool(each.skip))
        measures = uses_our(item, "accelbench")
        shown = {"precision": measures or uses_our(item, "precision"), "compile": measures}
        # Of stacked modes, it takes a backward one, so that their settings are in force.
        return max(self._expand(choice, marks, shown), key=lambda spec: spec.mode != "fwd")

    def assign(self, items: Sequence[pytest.Item]) -> None:
        """Give each of our tests its case, and refuse the run if any of them is ill-formed."""
        try:
            if self._options.devices:
                _ = self._devices.selected
            for item in items:
                spec = getattr(item, "callspec", None) and item.callspec.params.get(CASE)  # type: ignore[attr-defined]
                item.stash[SPEC] = spec = spec or self.single(item)
                if spec.skip:
                    item.add_marker(pytest.mark.skip(reason=spec.skip))
                elif spec.marks.compile_options:
                    _check_compile_options(item, spec)
            self._check_compilers([item.stash[SPEC] for item in items])
        except BadValue as error:
            self._problems[str(error)] = None
        if self._problems:
            raise pytest.UsageError(*self._problems)
        _mark_modes(items)

    def _check_compilers(self, specs: Sequence[CaseSpec]) -> None:
        defaults = {"eager", "default", *(spec.backend.default_compiler for spec in specs if spec.backend)}
        named = {*self._options.compile, *(spec.compile for spec in specs if not spec.skip)}
        if unusual := named - defaults - {"openxla", "inductor", *INDUCTOR_MODES}:
            import torch

            known = torch.compiler.list_backends(exclude_tags=())
            if unknown := sorted(unusual - set(known)):
                choices = ", ".join(["eager", "default", *INDUCTOR_MODES, *(each for each in known if each != "eager")])
                lines = (f"{name!r} is not a compile backend; choose from {choices}" for name in unknown)
                raise BadValue("\n".join(lines))


def _check_compile_options(item: pytest.Item, spec: CaseSpec) -> None:
    try:
        Compiler(spec.compile, spec.marks.compile_options).check()
    except BadValue as error:
        raise BadValue(f"{item.nodeid.partition('[')[0]}: accel(compile_options=...): {error}") from None


def _lacks_mode(backend: Backend | None, compiler: str) -> str | None:
    if backend and compiler in INDUCTOR_MODES and backend.default_compiler != "inductor":
        return f"{compiler} is a mode of Inductor, and {backend.id} compiles with {backend.default_compiler}"
    return None


def _axis(
    axis: str, marked: Sequence[T], flagged: Sequence[T], default: T, resolve: Callable[[T], T]
) -> list[tuple[T, str | None]]:
    """Return an axis's values. A flag narrows those that a test names; if none is left, one stays, skipped."""
    values = list(dict.fromkeys(map(resolve, marked or flagged or (default,))))
    kept = [value for value in values if not flagged or value in map(resolve, flagged)]
    why = f"--accel-{axis} leaves none of the test's values ({', '.join(map(str, values))})"
    return [(value, None) for value in kept] or [(values[0], why)]


def _mark_modes(items: Sequence[pytest.Item]) -> None:
    """Leave each case with its own mode's marker alone, so that `-m bwd` selects backward cases only."""
    for item in items:
        spec = item.stash[SPEC]
        is_one_mode = uses_our(item, "accelbench") or (spec.id and spec.marks.mode)
        modes = (spec.mode,) if is_one_mode else spec.marks.mode
        is_ours = ownership_of(item.config).is_ours
        for node in item.listchain():
            node.own_markers[:] = [
                mark for mark in node.own_markers if not (mark.name in MODES and is_ours(mark, item))
            ]
        for mode in modes:
            marker = getattr(pytest.mark, mode)
            if is_ours(marker.mark, item):
                item.add_marker(marker)


_CASES = pytest.StashKey[Cases]()


def cases_of(config: pytest.Config) -> Cases:
    if _CASES not in config.stash:
        config.stash[_CASES] = Cases(config)
    return config.stash[_CASES]
