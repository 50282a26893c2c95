"""Replaying a script from a CUDA graph. One launch costs the host a tenth of the script's own.

A graph fixes every address. A training loop soon gets the same ones from its memory pool at each turn.
"""

import os
import threading
from typing import Any

from cuprnn import _arrays
from cuprnn._errors import Error
from cuprnn.backends.fused.script import Script

_SIGHTINGS = 3  # before a set of addresses is worth a capture
_MOST_WATCHED = _MOST_GRAPHS = 8


def run(script: Script, addresses: tuple[int, ...], stream: Any) -> None:
    """Run the script on `stream`, a CuPy stream, from a graph if it has one for these addresses."""
    pointer = stream.ptr
    if not (pointer and stream.is_capturing()):
        graph = script.graphs.get(addresses) or _graph_if_due(script, addresses)
        if graph is not None:
            graph.launch(stream)
            return
    script.run(addresses, pointer)


def _graph_if_due(script: Script, addresses: tuple[int, ...]) -> Any:
    seen = script.sightings
    count = seen[addresses] = seen.get(addresses, 0) + 1
    if len(seen) > _MOST_WATCHED:
        seen.clear()
    if (
        count < _SIGHTINGS
        or len(script.graphs) >= _MOST_GRAPHS
        or addresses in script.graphs
        or not _may_capture()
    ):
        return None
    graph = script.graphs[addresses] = _capture(script, addresses)
    return graph


def _may_capture() -> bool:
    """During a capture, another thread's device-wide synchronisation would fail.

    So only a program's one working thread captures. Daemons, such as a progress bar's, do not count.
    """
    if threading.get_ident() != threading.main_thread().ident or os.environ.get("CUPRNN_GRAPHS") == "0":
        return False
    return sum(not thread.daemon for thread in threading.enumerate()) == 1


def _capture(script: Script, addresses: tuple[int, ...]) -> Any:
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
