"""Run functions side by side, and stop them all if one fails."""

import threading
from collections.abc import Callable, Sequence

_CLEAN_UP_TIME = 15.0


def at_once(functions: Sequence[Callable[[], None]], interrupt: Callable[[], None]) -> None:
    """Run each in a thread. On an error or Ctrl-C, `interrupt` has to make the others end, and the first is raised."""
    errors: list[BaseException] = []

    def run(function: Callable[[], None]) -> None:
        try:
            function()
        except BaseException as error:
            errors.append(error)
            interrupt()

    # Daemons, since one that is waiting for another run's lease cannot be told to stop.
    threads = [threading.Thread(target=run, args=[function], daemon=True) for function in functions]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException:
        interrupt()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(_CLEAN_UP_TIME)
        raise
    if errors:
        raise errors[0]
