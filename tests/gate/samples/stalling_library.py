import itertools

import scripted

COST = 2**-6  # Sums of it are exact.


def unused():
    return 1


def stalling(every):
    calls = itertools.count(1)

    def work():
        scripted.spend(COST if next(calls) % every else COST * 1)

    return work


def steady():
    return lambda: scripted.spend(COST * 1)
