"""Did the two sides measure the same thing?"""

from collections.abc import Iterator, Mapping

from ..._util.signature import Argument
from ..._util.units import first_few
from ...measure.timing.sampling import CallInfo

_ABSENT = Argument("absent")


def other_settings(base: CallInfo, head: CallInfo) -> str | None:
    changes = [
        f"{name} was {base.settings.get(name)} and is {head.settings.get(name)}"
        for name in {**base.settings, **head.settings}
        if base.settings.get(name) != head.settings.get(name)
    ]
    return f"the settings differ: {', '.join(changes)}" if changes else None


class InputCheck:
    """Compares the sides' arguments, pair after pair. What the head itself varies is random, and left out."""

    def __init__(self, *, same_test: bool) -> None:
        #: Both sides run one test, so a module that differs does so because of the code under test.
        self._same_test = same_test
        self._first: Mapping[str, Argument] | None = None
        self._random_values: set[str] = set()
        #: The arguments whose very size or keys are random.
        self.random_shapes: set[str] = set()

    def difference(self, base: CallInfo, head: CallInfo) -> str | None:
        if self._first is None:
            self._first = head.arguments
        for path, first, now in _differing(self._first, head.arguments):
            if first.kind == now.kind:
                self._random_values.add(path)
            else:
                self.random_shapes.add(first.name or now.name)
        named = [
            f"{path} was {was} and is {now}"
            for path, was, now in _differing(base.arguments, head.arguments)
            if not self._is_excused(path, was, now)
        ]
        return f"the inputs differ: {first_few(named, 3)}" if named else None

    def _is_excused(self, path: str, was: Argument, now: Argument) -> bool:
        if self._same_test and was.of_module and now.of_module:
            return True
        return (was.name or now.name) in self.random_shapes or (was.kind == now.kind and path in self._random_values)


def _differing(one: Mapping[str, Argument], other: Mapping[str, Argument]) -> Iterator[tuple[str, Argument, Argument]]:
    for path in {**other, **one}:
        if one.get(path) != other.get(path):
            yield path, one.get(path, _ABSENT), other.get(path, _ABSENT)
