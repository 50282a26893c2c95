"""Time many tilings on this GPU, and fit the weights in `cuprnn/backends/fused/plan/cost.py` to them.

    python tools/fit_cost_model.py measure times.jsonl
    python tools/fit_cost_model.py fit times.jsonl

Tilings are picked with the present weights, so a second round sharpens the first. Fitting needs SciPy.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np

import cuprnn
from cuprnn import _arrays
from cuprnn.backends.fused import plan as planning
from cuprnn.backends.fused.loops.persistent import PersistentLaunch
from cuprnn.backends.fused.plan import Limits, Plan, Tiling, Workload, ceil_div, cost
from cuprnn.backends.fused.plan.candidates import row, tables
from cuprnn.backends.fused.plan.spread import spread
from cuprnn.backends.fused.program import Program
from cuprnn.backends.fused.runtime import gpu as gpus
from cuprnn.diagnostics.bench.contenders.planning import workloads_of

DEVICE = "cuda:0"
SHORT, LONG = 8, 136
_SLOWEST = 1.6  # times the best estimate


class Layer(NamedTuple):
    cell: str
    hidden: int
    sequences: int
    directions: int = 1
    layer_norm: bool = False

    @property
    def spec(self) -> cuprnn.Spec:
        return cuprnn.Spec(
            self.cell, 8, self.hidden, bidirectional=self.directions == 2, layer_norm=self.layer_norm
        )


LAYERS = [
    *(
        Layer("lstm", *sizes)
        for sizes in ((32, 64), (64, 2048), (128, 256), (200, 100), (256, 4), (256, 640))
    ),
    *(
        Layer("lstm", *sizes)
        for sizes in ((256, 64, 2), (384, 64), (512, 64), (768, 16), (1024, 128), (1150, 20))
    ),
    *(Layer("lstm", *sizes) for sizes in ((384, 320), (1024, 192), (2048, 16))),
    *(Layer("gru", *sizes) for sizes in ((96, 16), (384, 128), (512, 32), (640, 256), (1024, 32))),
    Layer("rnn_relu", 1760, 16),
    *(Layer("lstm", *sizes, layer_norm=True) for sizes in ((128, 256), (256, 640), (384, 64), (384, 320))),
    Layer("gru", 512, 32, layer_norm=True),
]


class Timing(NamedTuple):
    """µs for a step, and the plan that took them."""

    layer: Layer
    plan: Plan
    time: float

    def bounds(self) -> list[dict[str, float]]:
        """The amounts of each term in a step, for each bound of `Cost.step_time`."""
        tiling, visits, blocks = self.plan.tiling, self.plan.visits, self.plan.busy_blocks
        launches = ceil_div(self.layer.directions, self.plan.side_by_side)
        found = [(tiling, visits), *[(cost.for_single_tile(tiling), launches)] * tiling.interleaved]
        return [
            {
                name: amount * count * (blocks if name.endswith("crowding") else 1)
                for name, amount in cost.terms(each).items()
            }
            for each, count in found
        ]


def estimate(amounts: dict[str, float]) -> float:
    return sum(cost.NANOSECONDS.get(name, 0) * amount for name, amount in amounts.items()) / 1000


def binding(timing: Timing) -> dict[str, float]:
    return max(timing.bounds(), key=estimate)


def candidates(limits: Limits, count: int) -> Iterator[tuple[Layer, list[Plan]]]:
    """For each layer, precision and pass, the likeliest plans, with no more than a few of one kind."""
    for layer in LAYERS:
        for precision in ("float16", "tf32", "float32")[: 1 if layer.layer_norm else 3]:
            for workload in workloads_of(layer.spec, precision):
                seen: Counter[Any] = Counter()
                picked = []
                for plan in _likely_plans(workload, layer, limits):
                    tiling = plan.tiling
                    kind = tiling.route, tiling.tile_sequences, tiling.interleaved
                    kind += tiling.split_k > 1, tiling.cell_warps > 0
                    group = *kind, tiling.group_blocks
                    if seen[kind] < max(1, count // 3) and seen[group] < 2:
                        seen.update([kind, group])
                        picked.append(plan)
                if picked:
                    yield layer, picked[: count if workload.itemsize == 2 else max(1, count * 2 // 3)]


def _likely_plans(workload: Workload, layer: Layer, limits: Limits) -> list[Plan]:
    """Fastest first. An interleaved tiling with nothing to interleave has an estimate that is not fitted."""

    def plan_for(tiling: Tiling) -> Plan:
        return spread(tiling, cost.cost_of(tiling), layer.sequences, layer.directions, limits)

    timed = [(table, plan_for(table).step_time) for table in tables(workload, limits)]
    least = min((np.min(times) for _, times in timed), default=0)
    plans = (
        plan_for(row(table, n)) for table, times in timed for n in np.flatnonzero(times < _SLOWEST * least)
    )
    fitted = (
        plan
        for plan in plans
        if plan.tiling.interleaved == (plan.groups * plan.tiling.tile_sequences < layer.sequences)
    )
    return sorted(fitted, key=lambda plan: plan.step_time)


def launch_times(layer: Layer, plan: Plan, steps: int) -> tuple[PersistentLaunch, list[float]]:
    """The time loop that follows the plan in a few training calls, and its µs in each."""
    workload, best_plan, record = plan.tiling.workload, planning.best_plan, PersistentLaunch.record
    launches, times = [], []

    def planned(asked: Workload, *problem: Any) -> Plan | None:
        return plan if asked == workload else best_plan(asked, *problem)

    def timed(launch: PersistentLaunch, frame: Any, *arguments: Any) -> None:
        if launch.plan is not plan:
            record(launch, frame, *arguments)
            return
        launches.append(launch)
        watch = Stopwatch(times)
        frame.script.add(watch.start, (), None)
        record(launch, frame, *arguments)
        frame.script.add(watch.stop, (), None)

    xp, is_tf32 = _arrays.namespace_on(DEVICE), workload.precision == "tf32"
    w = cuprnn.Weights.zeros(layer.spec, dtype="float32" if is_tf32 else workload.precision, device=DEVICE)
    w.flat = xp.random.uniform(-1, 1, w.flat.size) * layer.hidden**-0.5
    x = xp.random.standard_normal((steps, layer.sequences, layer.spec.input_size)).astype(w.dtype)
    cuprnn.clear_cache()
    with (
        mock.patch.object(planning, "best_plan", planned),
        mock.patch.object(PersistentLaunch, "record", timed),
        mock.patch.object(Program, "inside_plan", return_value=None),
    ):
        for _ in range(3):
            y, _, tape = cuprnn.forward(w, x, tf32=is_tf32, backend="fused")
            if workload.backward:
                cuprnn.backward(tape, y)
    cuprnn.clear_cache()
    return launches[0], times


class Stopwatch:
    """Adds the µs of the GPU's work between `start` and `stop` to `times`."""

    def __init__(self, times: list[float]) -> None:
        self._times = times

    def start(self) -> None:
        cupy = _arrays.cupy()
        cupy.ones(1 << 29, "uint8")  # keeps the GPU busy while the host launches, and the tape out of L2
        self._started = cupy.cuda.get_current_stream().record(cupy.cuda.Event())

    def stop(self) -> None:
        cuda = _arrays.cupy().cuda
        stopped = cuda.get_current_stream().record(cuda.Event())
        stopped.synchronize()
        self._times.append(1000 * cuda.get_elapsed_time(self._started, stopped))


def step_times(layer: Layer, plans: list[Plan]) -> Iterator[Timing]:
    """The difference between two lengths leaves out what a launch costs."""
    launch, _ = launch_times(layer, plans[0], SHORT)
    gpus.named(DEVICE).compile([launch.source_for(plan.tiling) for plan in plans])
    for plan in plans:
        short, long = (min(launch_times(layer, plan, steps)[1]) for steps in (SHORT, LONG))
        yield Timing(layer, plan, (long - short) / (LONG - SHORT))


def line_of(timing: Timing) -> str:
    return json.dumps([timing.layer, asdict(timing.plan.tiling), timing.plan[1:], timing.time])


def read_timings(path: Path) -> list[list[Timing]]:
    """In groups of one layer and workload."""
    groups = defaultdict(list)
    for layer, fields, rest, time in map(json.loads, path.read_text().splitlines()):
        tiling = Tiling(**fields | {"workload": Workload(*fields["workload"])})
        groups[Layer(*layer), tiling.workload].append(Timing(Layer(*layer), Plan(tiling, *rest), time))
    return list(groups.values())


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("path", type=Path)
@click.option("--count", default=12, help="Tilings for each layer and pass.")
def measure(path: Path, count: int) -> None:
    """Add timings to PATH."""
    with path.open("a") as file:
        for layer, plans in candidates(gpus.named(DEVICE).limits, count):
            for timing in step_times(layer, plans):
                print(line_of(timing), file=file, flush=True)


@main.command()
@click.argument("path", type=Path)
def fit(path: Path) -> None:
    """Print the weights that fit the timings in PATH, and how well they choose."""
    groups = read_timings(path)
    for _ in range(4):  # which bound holds depends on the weights
        cost.NANOSECONDS = fitted_weights(groups)
    print(f"NANOSECONDS = {json.dumps(cost.NANOSECONDS, indent=4)}")
    losses = [
        min(group, key=lambda each: estimate(binding(each))).time / min(each.time for each in group)
        for group in groups
    ]
    print(f"# The choice takes {np.mean(losses):.3f} times the best timed; {max(losses):.2f} at worst.")


def fitted_weights(groups: list[list[Timing]]) -> dict[str, float]:
    from scipy.optimize import nnls

    amounts = [list(map(binding, group)) for group in groups]
    names = sorted({name for group in amounts for each in group for name in each})
    rows, targets = [], []
    for group, own in zip(groups, amounts, strict=True):
        times = np.array([each.time for each in group])
        relative = np.array([[each.get(name, 0) for name in names] for each in own]) / (1000 * times[:, None])
        weights = (times.min() / times) ** 2
        # What counts is the order within a group, so its common error weighs less.
        rows.append((relative - 0.7 * np.average(relative, axis=0, weights=weights)) * weights[:, None])
        targets.append(0.3 * weights)
    fitted, _ = nnls(np.concatenate(rows), np.concatenate(targets))
    return {name: float(f"{value:.3g}") for name, value in zip(names, fitted, strict=True) if value}


if __name__ == "__main__":
    main()
