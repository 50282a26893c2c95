"""Time both loops on this GPU, and fit the rates in `cuprnn/backends/fused/plan/tiled_cost.py` to them.

    python tools/fit_tiled_model.py measure tiled.jsonl
    python tools/fit_tiled_model.py fit tiled.jsonl

Measuring needs sm_90, and fitting needs SciPy.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn._core.operator import Operator
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.forms import Estimates
from cuprnn.backends.fused.loops.tiled import products_of
from cuprnn.backends.fused.plan import Limits, TiledPlan, Workload, tiled_cost
from cuprnn.backends.fused.plan.tiled import Product, Tile, tiles_for
from cuprnn.backends.fused.program import Program, program_of
from cuprnn.backends.fused.recording import recording_of

DEVICE, STEPS = "cuda:0", 32
# The cell, I, H, directions and precision, and the batch sizes.
LAYERS = {
    ("gru", 128, 128, 2, "bfloat16"): (512, 2048, 8192),
    ("lstm", 256, 256, 1, "bfloat16"): (320, 640, 1280, 4096),
    ("lstm", 384, 384, 1, "bfloat16"): (256, 512, 1024, 2048, 4096),
    ("lstm", 1024, 512, 1, "bfloat16"): (256, 1024, 4096),
    ("lstm", 1024, 1024, 1, "bfloat16"): (64, 128, 192, 256, 512, 1024),
    ("lstm", 2048, 2048, 1, "bfloat16"): (32, 64, 128, 256),
    ("gru", 1024, 4096, 1, "bfloat16"): (16, 64),
    ("lstm", 384, 384, 1, "tf32"): (256, 640, 2048),
}


class Problem(NamedTuple):
    """One pass. `with_x` is its product with the input GEMM, if it has one."""

    with_x: Product
    sequences: int
    directions: int
    limits: Limits


class Timing(NamedTuple):
    """µs for a step, with the input GEMM. Without a tile, it is the persistent loop's."""

    problem: Problem
    product: Product
    tile: Tile | None
    time: float

    def estimate(self) -> float:
        with_x, sequences, directions, limits = self.problem
        feed = 0 if self.product.inputs else tiled_cost.feed_time(with_x, sequences * directions)
        if self.tile:
            return feed + tiled_cost.step_time(self.product, self.tile, sequences, directions, limits)
        plan = planning.best_plan(self.product.workload, sequences, directions, limits)
        return feed + tiled_cost.persistent_time(self.product, plan, sequences * directions)


def pass_time(program: Program, w: cuprnn.Weights, x: Any, plan: TiledPlan | None, backward: bool) -> float:
    """µs for a step of one pass. The other pass takes the persistent loop."""
    cupy, times = _arrays.cupy(), []
    stream = cupy.cuda.get_current_stream()
    with (
        mock.patch.object(program, "tiled_plan", lambda _, asked, *__: plan if asked == backward else None),
        mock.patch.object(program, "inside_plan", return_value=None),
        mock.patch.object(Estimates, "is_direct", return_value=False),
    ):
        for _ in range(3):
            cupy.ones(1 << 30, "uint8")  # keeps the GPU busy while the host launches
            events = [stream.record()]
            y, _, tape = cuprnn.forward(w, x, tf32=program.task.tf32, backend="fused")
            events.append(stream.record())
            cuprnn.backward(tape, y, need="state")
            events.append(stream.record())
            stream.synchronize()
            times.append(cupy.cuda.get_elapsed_time(*events[backward : backward + 2]))
    recording_of.cache_clear()
    program.passes.clear()
    return 1000 * min(times) / STEPS


def timings(layer: tuple[Any, ...], sizes: tuple[int, ...]) -> Iterator[Timing]:
    (cell, inputs, hidden, directions, precision), cupy = layer, _arrays.cupy()
    dtype = "float32" if precision == "tf32" else precision
    cuprnn.clear_cache()
    w = cuprnn.init(cell, inputs, hidden, bidirectional=directions == 2, dtype=dtype, device=DEVICE)
    program = program_of(
        Operator(w.spec, w.dtype, DEVICE, "train", tf32=precision == "tf32").task(False, False, ())
    )
    for backward, size in itertools.product((False, True), sizes):
        x = cupy.random.standard_normal((STEPS, size, inputs), "float32").astype(w.dtype)
        products = products_of(program.layers[0], backward, False, True)
        problem = Problem(products[-1], size, directions, program.gpu.limits)
        yield Timing(problem, products[0], None, pass_time(program, w, x, None, backward))
        for product in products:
            for tile in tiles_for(product, problem.limits):
                plan = TiledPlan(product, tile, 0)
                yield Timing(problem, product, tile, pass_time(program, w, x, plan, backward))


def read_timings(path: Path) -> list[list[Timing]]:
    """In groups of one problem."""

    def product_of(fields: list[Any]) -> Product:
        return Product(Workload(*fields[0]), *fields[1:])

    groups = defaultdict(list)
    for (with_x, *sizes, limits), product, tile, time in map(json.loads, path.read_text().splitlines()):
        problem = Problem(product_of(with_x), *sizes, Limits(*limits)._replace(clusters=tuple(limits[3])))
        groups[problem].append(Timing(problem, product_of(product), tile and Tile(*tile), time))
    return list(groups.values())


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("path", type=Path)
def measure(path: Path) -> None:
    """Add timings to PATH."""
    with path.open("a") as file:
        for layer, sizes in LAYERS.items():
            for timing in timings(layer, sizes):
                print(json.dumps(timing), file=file, flush=True)


@main.command()
@click.argument("path", type=Path)
def fit(path: Path) -> None:
    """Print the rates that fit the timings in PATH, and how well they choose."""
    from scipy.optimize import least_squares

    groups = read_timings(path)
    # A tile that is far from the best may be estimated badly.
    weighted = [
        (each, (min(other.time for other in group) / each.time) ** 2 if each.tile else 1)
        for group in groups
        for each in group
    ]

    def errors(logarithms: np.ndarray) -> list[float]:
        tiled_cost.RATES = dict(zip(tiled_cost.RATES, np.exp(logarithms), strict=True))
        return [weight * np.log(each.estimate() / each.time) for each, weight in weighted]

    errors(least_squares(errors, np.log(list(tiled_cost.RATES.values()))).x)
    rounded = {name: float(f"{rate:.3g}") for name, rate in tiled_cost.RATES.items()}
    print(f"RATES = {json.dumps(rounded, indent=4)}")
    losses = [min(group, key=Timing.estimate).time / min(each.time for each in group) for group in groups]
    print(f"# The choice takes {np.mean(losses):.3f} times the best timed; {max(losses):.2f} at worst.")


if __name__ == "__main__":
    main()
