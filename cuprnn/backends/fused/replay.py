"""Replaying a script from a CUDA graph. One launch costs the host a tenth of the script's own.

A graph fixes every address. A training loop soon gets the same ones from its memory pool at each turn.
"""

import collections
import os
import threading
from typing import Any

from cuprnn import _arrays
from cuprnn._errors import Error
from cuprnn.backends.fused.script import Addresses, Script

_SIGHTINGS = 3  # before a set of addresses is worth a capture
_SIGHTINGS_TO_DISPLACE = 16  # so that a loop with too many sets does not spend its time capturing
_MOST_WATCHED = _MOST_GRAPHS = 8
_MOST_DUE = 64


class Replayer:
    """Runs scripts on one GPU, from a graph if they have one for the addresses."""

    def __init__(self) -> None:
        self._runtime = _arrays.cupy().cuda.runtime
        # A thread that may not capture, such as PyTorch's for backward, leaves that to the one that may.
        self._due: collections.deque[tuple[Script, Addresses]] = collections.deque(maxlen=_MOST_DUE)

    def run(self, script: Script, addresses: Addresses, stream: int) -> None:
        if stream and self._runtime.streamIsCapturing(stream):
            script.run(addresses, stream)
            return
        graph = script.graphs.get(addresses)
        if graph is not None:
            self._runtime.graphLaunch(graph.graphExec, stream)
        else:
            script.run(addresses, stream)
            if _is_due(script, addresses):
                self._due.append((script, addresses))
        if self._due and _may_capture():
            self._capture_due()

    def _capture_due(self) -> None:
        while self._due:
            script, addresses = self._due.popleft()
            if addresses in script.graphs:
                continue
            if len(script.graphs) >= _MOST_GRAPHS:
                del script.graphs[next(iter(script.graphs))]
            script.graphs[addresses] = _capture(script, addresses)
            script.sightings.pop(addresses, None)


def _is_due(script: Script, addresses: Addresses) -> bool:
    seen = script.sightings
    count = seen[addresses] = seen.get(addresses, 0) + 1
    if len(seen) > _MOST_WATCHED:
        seen.clear()
    enough = _SIGHTINGS if len(script.graphs) < _MOST_GRAPHS else _SIGHTINGS_TO_DISPLACE
    return count >= enough and addresses not in script.graphs


def _may_capture() -> bool:
    """During a capture, another thread's device-wide synchronisation would fail.

    So only a program's one working thread captures. Daemons, such as a progress bar's, do not count.
    """
    if threading.get_ident() != threading.main_thread().ident or os.environ.get("CUPRNN_GRAPHS") == "0":
        return False
    return sum(not thread.daemon for thread in threading.enumerate()) == 1


def _capture(script: Script, addresses: Addresses) -> Any:
    """The graph, or `None` if it could not be made. Nothing runs."""
    side = _arrays.cupy().cuda.Stream(non_blocking=True)
    try:
        side.begin_capture()
        try:
            script.run(addresses, side.ptr)
        finally:
            graph = side.end_capture()
    except (Error, RuntimeError, MemoryError):
        return None
    return graph
