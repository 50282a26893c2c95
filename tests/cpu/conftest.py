import pytest

pytest.importorskip("llvmlite")

import cuprnn
from cuprnn.backends.cpu import time_loop


@pytest.fixture
def fresh():
    """For a test that changes how kernels are made or divided: none comes in, and none goes out."""
    cuprnn.clear_cache()
    yield
    cuprnn.clear_cache()


@pytest.fixture
def divisions(fresh, monkeypatch):
    """The `Division` of each time loop that is lowered."""
    found, divide = [], time_loop.divide

    def recording(*arguments):
        found.append(divide(*arguments))
        return found[-1]

    monkeypatch.setattr(time_loop, "divide", recording)
    return found
