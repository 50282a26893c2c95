import pytest


@pytest.fixture
def as_file(tmp_path):
    """Write bytes to `model.bin`, a name that says nothing of their format."""

    def write(data):
        (path := tmp_path / "model.bin").write_bytes(data)
        return path

    return write
