"""What a suite is, and what it is told."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from cuprnn.diagnostics.bench import harness
from cuprnn.diagnostics.bench.harness import Entry, Method
from cuprnn.diagnostics.bench.report import Case, Outcomes, Report
from cuprnn.diagnostics.bench.shapes import Floor, Shape
from cuprnn.diagnostics.bench.table import Table

Measured = Iterator[tuple[Case, Outcomes]]


class Settings(NamedTuple):
    """What the command's options say. An empty filter stands for all, or for the usual ones."""

    device: str
    shapes: Sequence[Shape]
    precisions: Sequence[str]
    modes: Sequence[str]
    seconds: float
    factors: Sequence[float] = (1.0,)
    contenders: Sequence[str] = ()
    without: Sequence[str] = ()
    some_options: Sequence[str] = ()
    only: Sequence[str] = ()
    threads: Sequence[int] = (1, 2)
    floor: tuple[float, float] = Floor()

    def cases(self, suite: str, modes: Sequence[str] = ()) -> Iterator[Case]:
        choices = self.precisions, self.factors, self.shapes, modes or self.modes
        for precision, factor, shape, mode in itertools.product(*choices):
            yield Case(suite, shape.stretched(factor), precision, mode, factor)

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.only or name in self.only]

    def fitted(self, shape: Shape) -> Shape:
        """One of a suite's own shapes, which are sized for a GPU."""
        return shape.shrunk() if self.device == "cpu" else shape

    def measure(self, entries: Mapping[str, Entry]) -> Outcomes:
        """By the usual method."""
        return harness.measure(entries, self.device, Method(self.seconds))


class Suite(NamedTuple):
    """The usual settings are those on a GPU.

    Attributes:
        run: Yields each case and its contenders' outcomes as soon as it has them.
        views: They show its cases in a report.
        shapes: The usual ones. If there are none, the suite has sizes of its own.
        rows: The names that `--only` takes.
        on_cpu: Its shapes on the CPU, where a GPU's would take too long.
    """

    run: Callable[[Settings], Measured]
    views: Sequence[Callable[[Report], Iterable[Table]]]
    shapes: Sequence[Shape] = ()
    precisions: Sequence[str] = ("bfloat16",)
    modes: Sequence[str] = ("train",)
    seconds: float = Method().seconds
    rows: Sequence[str] = ()
    on_cpu: Sequence[Shape] = (Shape("small"),)
