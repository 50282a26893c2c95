"""Which steps count in a model that is written. A recurrent node takes lengths, and a mask becomes those."""

import numpy as np

from cuprnn.convert._formats.onnx.builder import Builder


class Steps:
    """Sequences of `lengths`, (B,) int32, that are padded to `time`, (1,) int64.

    Attributes:
        flags: (T, B, 1) bool, false in the padding.
    """

    def __init__(self, graph: Builder, time: str, lengths: str) -> None:
        self.time, self.lengths = time, lengths
        times = graph.add("Range", graph.scalar(0), graph.add("Squeeze", time), graph.scalar(1))
        ends = graph.unsqueezed(graph.cast(lengths, "int64"), 1)
        self.flags = graph.add("Less", graph.unsqueezed(times, 1, 2), ends)


class Gaps:
    """The steps that `mask`, (T, B, 1) bool, skips.

    Attributes:
        closed: The steps once the others have moved to the front of each sequence.
    """

    def __init__(self, graph: Builder, padded: Steps, mask: str) -> None:
        self._graph, self._padded, self._counts = graph, padded, graph.add("And", mask, padded.flags)
        self._ones = graph.cast(self._counts, "int32")
        lengths = graph.add("ReduceSum", self._ones, graph.integers(0, 2), keepdims=0)
        self.closed = Steps(graph, padded.time, lengths)

    def close(self, x: str) -> str:
        graph, results = self._graph, [self._graph.fresh("TopK") for _ in range(2)]
        graph.node("TopK", [self._ones, self._padded.time], results, axis=0)  # ties keep their order
        return self._at_steps(x, results[1])

    def open(self, y: str, repeats: bool, reverse: bool, dtype: np.dtype) -> str:
        """Each step back in its place. A skipped one is zero, or repeats the one that ran before it."""
        graph, counts = self._graph, self._counts
        so_far = graph.add("CumSum", self._ones, graph.scalar(0))
        place = graph.add("Sub", so_far, self._ones if reverse else graph.scalar(1, "int32"))
        if repeats:  # past a sequence's last step, y is zero already
            has_run = graph.add("GreaterOrEqual", place, graph.scalar(0, "int32"))
            counts = graph.add("And", has_run, self._padded.flags)
        return graph.add("Where", counts, self._at_steps(y, place), graph.scalar(0, dtype))

    def _at_steps(self, values: str, steps: str) -> str:
        graph = self._graph
        return graph.add("GatherElements", values, graph.add("Expand", steps, graph.add("Shape", values)))
