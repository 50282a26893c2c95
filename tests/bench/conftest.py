import pytest

from cuprnn.diagnostics.bench.contenders import own


@pytest.fixture
def on_reference(monkeypatch):
    """For tests of the other contenders, which need not wait for a compiler."""
    functional = own.functional
    monkeypatch.setattr(own, "functional", lambda _, *rest: functional("reference", *rest))
