"""`ScanPass`: all the code of one pass over one layer, in arrays that have names but no addresses yet."""

from collections.abc import Callable

from cuprnn._cache import cached
from cuprnn._compiler import graph, precision, step
from cuprnn._compiler.graph import SEQUENCES, Name, kind_of
from cuprnn._compiler.hoisting import Stores
from cuprnn._compiler.scan import Program, Scan
from cuprnn.backends.fused.scans.arrays import Setting
from cuprnn.backends.fused.scans.blocks import block_loop
from cuprnn.backends.fused.scans.grid import GridLoop
from cuprnn.backends.fused.scans.loop import TimeLoop
from cuprnn.backends.fused.scans.outer import Outer

LOOPS: tuple[Callable[[Program, Setting], TimeLoop], ...] = block_loop, GridLoop


class ScanPass:
    """
    Args:
        masked, learned: As for `Scan.backward`.
        unwanted: The gradients that backward leaves out: "dx", "dw", or a given value's.

    Attributes:
        before, after: What runs on either side of the `loop`. Their stages are in one `source`.
        shapes: Of all its values.
    """

    def __init__(
        self,
        scan: Scan,
        setting: Setting,
        masked: bool,
        learned: tuple[bool, ...],
        unwanted: frozenset[Name],
    ) -> None:
        self.loop = _loop_of(scan, setting, masked, learned)
        before, _, after = self.loop.program
        after = {name: value for name, value in after.items() if unwanted.isdisjoint((name, kind_of(name)))}
        values = (value for stores in self.loop.program for value in stores.values())
        self.shapes = {node.shape for node in graph.walk(values)}
        outer = Outer(self.loop.arrays)
        self.before = outer.work("before", _needed(before, self.loop.buffers, after))
        self.after = outer.work("after", after)
        self.source, self.outer_buffers = outer.source(), outer.most_buffers
        self.most_buffers = max(self.outer_buffers, len(self.loop.buffers))


pass_of = cached(512)(ScanPass)


@cached(512)
def _loop_of(scan: Scan, setting: Setting, masked: bool, learned: tuple[bool, ...]) -> TimeLoop:
    program = scan.backward(masked, learned) if setting.backward else _forward(scan, learned)
    values = (value for stores in program for value in stores.values())
    setting = setting._replace(same_bits=precision.compares_values(values))
    best = min((kind(program, setting) for kind in LOOPS), key=lambda loop: loop.time)
    best.write()
    return best


def _forward(scan: Scan, learned: tuple[bool, ...]) -> Program:
    """With the learned states, and with what `trace` reads."""
    before, body, after = scan.forward
    for index in (index for index, starts in enumerate(learned) if starts):
        width = scan.states[index].width
        before = before | {("first", index): graph.broadcast(step.learned(index, width), (SEQUENCES, width))}
    if scan.switches.taps:
        shown = [value for name, value in body.items() if kind_of(name) == "shown"]
        body = {
            name: value for name, value in body.items() if kind_of(name) != "shown" or name == ("shown", 0)
        }
        body |= {("traced", index): value for index, value in enumerate(shown)}
    return Program(before, body, after)


def _needed(before: Stores, in_loop: list[Name], after: Stores) -> Stores:
    leaves = (node for node in graph.walk([*after.values(), *before.values()]) if node.op == "input")
    read = {*in_loop, *(leaf.attribute for leaf in leaves)}
    return {
        name: value for name, value in before.items() if name in read or kind_of(name) in ("first", "taped")
    }
