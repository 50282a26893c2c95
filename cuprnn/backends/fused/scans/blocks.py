"""`BlockLoop`: the time loop of scan_blocks.cu."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

from cuprnn._compiler import graph, step
from cuprnn._compiler.graph import ROWS, SEQUENCES, Name, Node, Shape, kind_of
from cuprnn._compiler.scan import Program
from cuprnn.backends.fused.plan import ceil_div, padded, rates
from cuprnn.backends.fused.runtime.launches import Kernel
from cuprnn.backends.fused.scans import private
from cuprnn.backends.fused.scans.arrays import Setting
from cuprnn.backends.fused.scans.code import listed
from cuprnn.backends.fused.scans.elements import FOUR
from cuprnn.backends.fused.scans.loop import MOST_THREADS, TimeLoop, states_of
from cuprnn.backends.fused.scans.mapping import WARP, Lanes, Team
from cuprnn.backends.nests import slices
from cuprnn.backends.nests.fusion import Costs, Nest, nests_of
from cuprnn.backends.nests.scalars import Place

COSTS = Costs(barrier=6000, element=6)
SLICE_ELEMENTS = 256, 2048  # the least and the most of the largest state
THREADS_PER_SM = 512  # with more, each has too few registers to keep its indices
FEW, _SLOW = 128, ("power", "log", "log1p", "expm1", "sin", "cos", "tan", "arctan2")
MOST_AHEAD = 8  # elements of one input that a thread loads a step ahead
_L1_BYTES = 160 << 10
_MOST_TRIES, MOST_PLANS, _CLEARLY = 8, 3, 1.4


class BlockLoop(TimeLoop):
    """A block owns a sequence, or a slice of one."""

    by_sequence = True

    def __init__(self, program: Program, setting: Setting, slicing: slices.Slicing) -> None:
        super().__init__(program, setting, slicing)
        self.blocks, per_sm = slicing.count, math.ceil(_sequences_per_sm(setting) * slicing.count)
        levels = [list(level) for _, level in itertools.groupby(slicing.nests, lambda each: each[0].level)]
        sizes = (
            [graph.elements(slicing.local_shape(nest.shape, axis)) for nest, axis in own] for own in levels
        )
        largest = max(sum(padded(size, WARP) for size in own) for own in sizes)
        most = min(MOST_THREADS, max(2 * WARP, THREADS_PER_SM // per_sm), largest)
        self._threads = 1 << most.bit_length() - 1
        self._together = min(per_sm, max(1, THREADS_PER_SM // self._threads))
        self._read = self._place_arrays()

        own = self._private
        far = setting.itemsize * sum(
            own.elements(*each) for each in self._read.items() if not own.is_on_chip(each[0])
        )
        is_cached = far * self._together <= _L1_BYTES
        latency = rates.SCAN_L1_LATENCY if is_cached else rates.SCAN_L2_LATENCY
        team = Team(self._threads, is_on_chip=own.is_on_chip, latency=latency)
        self._levels = [self._planned(level, team) for level in levels]
        if (used := max(level.threads for level in self._levels)) <= self._threads // 2:
            self._threads = max(WARP, 1 << (used - 1).bit_length())  # an idle warp still has to find that out
            self._levels = [self._planned(level, team._replace(threads=self._threads)) for level in levels]
        busy = max(sum(level.issue for level in self._levels), 0 if is_cached else far / rates.SCAN_L2_BYTES)
        alone = sum(max(level.issue, level.latency) + rates.SCAN_BLOCK_BARRIER for level in self._levels)
        self.time = max(per_sm * busy, alone * ceil_div(per_sm, self._together))

    def write(self) -> None:
        own, count, ahead, first = self._private, self._slicing.count, [], 0
        for name in own.ahead:
            shape = self._slicing.local_shape(self._read[name], own.axes.get(name))
            wide = FOUR if graph.elements(shape) > WARP and shape[-1] % FOUR == 0 else 1
            threads, leaf = graph.elements(shape) // wide, graph.leaf(name, self._read[name])
            lanes = Lanes(wide, rounds=ceil_div(threads, self._threads), first_thread=first)
            ahead.append(self._copy(leaf, name, name, own.outside, own.home, lanes))
            first += padded(threads, WARP)
        *levels, last = map(self._written, self._levels)
        lists = {"Ahead": listed(ahead), "Levels": listed(levels), "LastLevel": last, **self._ends()}
        macros = {"threads": self._threads, "blocks_per_sm": self._together}
        source = self._setting.source("scan_blocks.cu", self._module, lists, **macros)
        shared_bytes = max(1, own.end) * self._setting.itemsize
        self.kernel = Kernel(source, "time_loop", self._threads, shared_bytes, starts_early=False)
        self.summary = "a block for each sequence" if count == 1 else f"{count} blocks for each sequence"

        after, totals = self.program.after, {}
        for name, rows in itertools.product(own.shares, (ROWS, SEQUENCES)):
            shape = graph.resized(own.written[name], 0, rows)
            shares = graph.leaf(name, (rows, count, *shape[1:]))
            totals[graph.leaf(name, shape)] = graph.reshape(graph.reduce("sum", shares, 1), shape)
        after = dict(zip(after, graph.rewrite(after.values(), totals), strict=True))
        self.program = self.program._replace(after=after)

    def _place_arrays(self) -> dict[Name, Shape]:
        """Finds how each is cut, and shares out shared memory. Returns the shapes of those that are read."""
        slicing, own = self._slicing, self._private
        loads, sums = (collections.defaultdict[Name, list[Place]](list) for _ in range(2))
        for cut in slicing.nests:
            read, written = slicing.accesses(*cut)
            for place in (*read, *(each for each in written if kind_of(each.array) == "sum")):
                (sums if kind_of(place.array) == "sum" else loads)[place.array].append(place)
        for name, places in (loads | sums).items() if slicing.count > 1 else ():
            own.axes.setdefault(name, slicing.axis_of(places))
        own.shares |= {name for name in sums if slicing.count > 1 and own.axes[name] is None}

        shapes = {name: places[0].shape for name, places in loads.items()}
        wanted = {state.attribute: state.shape for state in states_of(self.program)}
        wanted |= {
            name: shape for name, shape in own.written.items() if kind_of(name) in ("temporary", "sum")
        }
        for name, shape in shapes.items():
            if _is_input(name, shape) and own.elements(name, shape) <= MOST_AHEAD * self._threads:
                wanted[name] = shape
        # Some is left for the warps that share a sum, and for L1.
        room = min(self._setting.limits.shared_bytes // self._together * 3 // 4, _L1_BYTES)
        own.put_on_chip(wanted.items(), room // self._setting.itemsize)
        return shapes


def block_loop(program: Program, setting: Setting) -> BlockLoop:
    """With the first slicing, unless a later one is clearly faster: a slice may repeat much of the work."""
    program = _with_slow_work_before(program)
    nests = nests_of(program.body, COSTS, lambda leaf: kind_of(leaf.attribute) == "new")
    slicings = itertools.islice(_slicings(nests, states_of(program), setting), MOST_PLANS)
    loops = [BlockLoop(program, setting, slicing) for slicing in slicings]
    return min(loops, key=lambda loop: loop.time * (1 if loop is loops[0] else _CLEARLY))


def _is_input(name: Name, shape: Shape) -> bool:
    """Whether each step reads a row of it that is there before the loop starts."""
    return shape[0] == ROWS and kind_of(name) not in (*private.KINDS, "context")


def _with_slow_work_before(program: Program) -> Program:
    """A step of few elements waits for every slow function. Backward has many that only read the tape."""
    nodes = graph.walk(program.body.values())
    late = graph.dependents(nodes, lambda node: step.kind_of(node) in ("state", "dshown"))
    slow = [
        node for node in nodes if node.op in _SLOW and node not in late and graph.elements(node.shape) <= FEW
    ]
    leaves = {node: graph.leaf(("feed", "slow", index), node.shape) for index, node in enumerate(slow)}
    body = dict(zip(program.body, graph.rewrite(program.body.values(), leaves), strict=True))
    return Program(
        program.before | {leaf.attribute: node for node, leaf in leaves.items()}, body, program.after
    )


def _slicings(nests: Sequence[Nest], states: Sequence[Node], setting: Setting) -> Iterator[slices.Slicing]:
    """First those with about four blocks for an SM, where the slices are then neither tiny nor huge."""
    largest = max(states, key=lambda state: state.width)
    wanted = min(max(largest.width * _sequences_per_sm(setting) / 4, SLICE_ELEMENTS[0]), SLICE_ELEMENTS[1])
    small = ((n, size) for size in largest.shape[1:] for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    counts = {count for n, size in small for count in (n, size // n)}
    nearest = sorted(counts, key=lambda count: (abs(math.log(largest.width / count / wanted)), count))
    for count in itertools.takewhile(lambda count: count > 1, nearest[:_MOST_TRIES]):
        yield from filter(None, [slices.slicing_of(nests, states, count)])
    yield slices.whole(nests)


def _sequences_per_sm(setting: Setting) -> float:
    return setting.size * setting.chains / setting.limits.sms
