"""A suite with its own `device`, `precision` and `mesh`, and no use for the plugin."""

import sys

import pytest


def pytest_generate_tests(metafunc):
    if metafunc.function.__name__ == "test_hook":
        metafunc.parametrize("device", ["phone"])


@pytest.fixture
def precision():
    return 3


def test_hook(device):
    assert device == "phone"


@pytest.mark.parametrize("device", ["tablet"])
def test_marker(device, precision):
    assert precision == 3


def test_plugin_loaded_earlier(mesh):
    assert mesh == "theirs"


def test_no_torch():
    assert "torch" not in sys.modules
