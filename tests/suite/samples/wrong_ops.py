"""A plugin that replaces each op with one that is off by the factor BY: in its result, or only in its gradient."""

import os

import pytest


def off(y):
    factor = float(os.environ["BY"])
    return y * factor if os.environ["WRONG"] == "result" else y.detach() + (y - y.detach()) * factor


@pytest.fixture(autouse=True)
def wrong(request, monkeypatch):
    name = request.function.__name__.removeprefix("test_")
    right = getattr(request.module, name)

    def variant(*args):
        result = right(*args)
        return tuple(map(off, result)) if isinstance(result, tuple) else off(result)

    monkeypatch.setattr(request.module, name, variant)
