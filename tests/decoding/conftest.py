import pytest

from sharpserve.decoding.registry import METHODS


@pytest.fixture(autouse=True)
def restore_registry():
    original = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(original)
