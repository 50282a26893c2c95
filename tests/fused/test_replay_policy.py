"""Which addresses get a graph. `test_replay.py` runs the graphs themselves."""

from types import SimpleNamespace

import pytest

from cuprnn.backends.fused import replay
from cuprnn.backends.fused.script import Addresses, Script


@pytest.fixture
def loop(monkeypatch):
    """`loop(xs)` runs one script at these addresses, and says how each call went."""
    script, events = Script(), []
    script.steps.append(lambda addresses, stream: events.append("launched"))
    runtime = SimpleNamespace(graphLaunch=lambda graph, stream: events.append("replayed"))
    monkeypatch.setattr(
        replay._arrays, "cupy", lambda: SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    )
    monkeypatch.setattr(replay, "_may_capture", lambda: True)
    monkeypatch.setattr(
        replay, "_capture", lambda *_: events.append("captured") or SimpleNamespace(graphExec=0)
    )
    replayer = replay.Replayer()

    def run(xs):
        events.clear()
        for x in xs:
            replayer.run(script, Addresses(x=x), 0)
            assert len(script.graphs) <= 8
        return events

    return run


def test_the_third_call_is_captured(loop):
    assert loop([1] * 5) == ["launched"] * 3 + ["captured"] + ["replayed"] * 2


def test_addresses_that_do_not_return_are_not_captured(loop):
    assert set(loop(range(100))) == {"launched"}


def test_new_addresses_displace_the_oldest_graph(loop):
    assert loop([*range(8)] * 3).count("captured") == 8
    assert loop([8] * 17) == ["launched"] * 16 + ["captured", "replayed"]
    assert loop(range(9)) == ["launched"] + ["replayed"] * 8


def test_a_loop_with_too_many_addresses_seldom_captures(loop):
    loop([*range(8)] * 3)
    events = loop([*range(12)] * 200)
    assert 0 < 16 * events.count("captured") <= events.count("launched") < events.count("replayed")
