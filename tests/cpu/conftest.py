import pytest

pytest.importorskip("llvmlite")

from cuprnn.backends.cpu import BACKEND, direct, layer


@pytest.fixture
def fresh():
    """For a test that changes how kernels are made or divided: none comes in, and none goes out."""
    BACKEND.clear_cache()
    yield
    BACKEND.clear_cache()


@pytest.fixture
def launches(fresh, monkeypatch):
    """Each `Launch` that runs."""
    found, launch_of = [], layer.launch_of

    def recording(*arguments):
        found.append(launch_of(*arguments))
        return found[-1]

    for module in (layer, direct):
        monkeypatch.setattr(module, "launch_of", recording)
    return found
