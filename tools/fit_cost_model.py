"""Time many tilings on this GPU, and fit the weights in `cuprnn/backends/fused/cost.py` to them.

    python tools/fit_cost_model.py measure times.jsonl
    python tools/fit_cost_model.py fit times.jsonl

Tilings are picked with the present weights, so a second round sharpens the first. Fitting needs SciPy.
"""

import json
import multiprocessing
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import cuprnn
from cuprnn.backends.fused import compiler, cost
from cuprnn.backends.fused import gpu as gpus
from cuprnn.backends.fused.layout import lay_out_forward
from cuprnn.backends.fused.plan import Plan, plans
from cuprnn.backends.fused.recurrence import TimeLoops
from cuprnn.backends.fused.script import Addresses, Arena, Script
from cuprnn.backends.fused.task import Task, Wanted
from cuprnn.backends.fused.tiling import Limits, Tiling
from cuprnn.backends.fused.variant import Cell, Variant, padded, variant_of
from cuprnn.backends.fused.waves import Order

SHORT, LONG = 8, 136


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


def candidates(limits: Limits, count: int) -> Iterator[tuple[Layer, Plan]]:
    """For each layer, pass and precision, the likeliest plans, with no more than a few of one kind."""
    for layer in LAYERS:
        precisions = [("float16", False), ("float32", True), ("float32", False)]
        for dtype, tf32 in precisions[: 1 if layer.layer_norm else 3]:
            for mode in ("train", "backward"):
                variant = variant_of(layer.spec, np.dtype(dtype), tf32, mode)
                ranked = plans(variant, padded(layer.sequences), layer.directions, limits)
                ranked.sort(key=lambda plan: plan.step_time)
                seen: Counter[Any] = Counter()
                picked = []
                for plan in ranked:
                    tiling = plan.tiling
                    kind = (
                        tiling.route,
                        tiling.split > 1,
                        tiling.rows,
                        tiling.interleaved,
                        tiling.cell_warps > 0,
                    )
                    group = *kind, tiling.members
                    if (
                        seen[kind] < count // 3
                        and seen[group] < 2
                        and plan.step_time < 1.6 * ranked[0].step_time
                    ):
                        seen.update([kind, group])
                        picked.append((layer, plan))
                yield from picked[: count if variant.itemsize == 2 else count * 2 // 3]


def precompile(job: tuple[Plan, int]) -> None:
    tiling = job[0].tiling
    compiler.machine_code(tiling.variant.source, tiling.settings(), job[1])


def step_time(gpu: gpus.Gpu, layer: Layer, plan: Plan, values: Any) -> float:
    """µs for a step, from two lengths. `values` are plausible gates and inputs."""
    cupy, backward = gpu.xp, plan.tiling.variant.backward
    w = cuprnn.Weights.zeros(layer.spec, dtype=values.dtype, device="cuda")
    w.flat = (values[: w.flat.size] - 0.5) / layer.hidden**0.5
    wanted = Wanted(False, (False, False), True, True, False, False, 0, False, 1.0) if backward else None
    start, end, times = cupy.cuda.Event(), cupy.cuda.Event(), []
    for steps in (SHORT, LONG):
        task = Task(
            w.device, w.spec, w.dtype, False, "train", layer.sequences, steps, steps * layer.sequences
        )
        script, kept, order = Script(), Arena("kept"), Order(plan)
        arrays = lay_out_forward(task, 0, script.scratch, kept)
        TimeLoops(script, gpu, task, order, arrays, [arrays[0].y], wanted).add_wave(0, order.waves(task)[0])
        h, c = cupy.empty((2, layer.directions * layer.sequences * layer.hidden), "float32")
        y, scratch = (
            values[: task.rows * w.spec.output_size].copy(),
            cupy.empty(script.scratch.nbytes, "uint8"),
        )
        buffers = {"weights": w.flat, "y": y, "scratch": scratch, "h": h, "c": c}
        for _ in range(2):
            buffers["kept"] = values[: kept.nbytes // values.itemsize].copy()
            addresses = Addresses(**{name: gpu.address(array) for name, array in buffers.items()})
            values[: 1 << 25].copy()  # keeps the GPU busy while the host launches, and the tape out of L2
            start.record()
            script.run(addresses, gpu.stream())
            end.record()
            end.synchronize()
            times.append(1000 * cupy.cuda.get_elapsed_time(start, end))
    return (min(times[2:]) - min(times[:2])) / (LONG - SHORT)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("path", type=Path)
@click.option("--count", default=12, help="Tilings for each layer and pass.")
def measure(path: Path, count: int) -> None:
    """Add timings to PATH."""
    with multiprocessing.Pool() as pool, path.open("a") as file:  # forks before CUDA starts
        gpu = gpus.named("cuda:0")
        jobs = list(candidates(gpu.limits, count))
        wide = gpu.xp.random.default_rng(0).random(1 << 29, dtype="float32") * 0.8 + 0.1
        values = {4: wide, 2: wide.astype("float16")}
        compiled = pool.imap(precompile, [(plan, gpu.architecture) for _, plan in jobs])
        for (layer, plan), _ in zip(jobs, compiled, strict=True):
            time = step_time(gpu, layer, plan, values[plan.tiling.variant.itemsize])
            print(json.dumps([layer, asdict(plan.tiling), plan[1:], time]), file=file, flush=True)


def read_timings(path: Path) -> dict[Any, list[tuple[Plan, float]]]:
    timings = defaultdict(list)
    for layer, fields, rest, time in map(json.loads, path.read_text().splitlines()):
        variant = Variant(*fields["variant"])
        tiling = Tiling(**fields | {"variant": variant._replace(cell=Cell(*variant.cell))})
        timings[Layer(*layer), tiling.variant].append((Plan(tiling, *rest), time))
    return timings


@main.command()
@click.argument("path", type=Path)
def fit(path: Path) -> None:
    """Print the weights that fit the timings in PATH, and how well they choose."""
    groups = list(read_timings(path).values())
    for _ in range(4):  # which bound holds depends on the weights
        cost.NANOSECONDS = fitted_weights(groups)
    print(f"NANOSECONDS = {json.dumps(cost.NANOSECONDS, indent=4)}")
    losses = [
        min(group, key=lambda each: each[0].step_time)[1] / min(time for _, time in group) for group in groups
    ]
    print(f"# The choice takes {np.mean(losses):.3f} times the best timed; {max(losses):.2f} at worst.")


def fitted_weights(groups: list[list[tuple[Plan, float]]]) -> dict[str, float]:
    from scipy.optimize import nnls

    amounts = [[_amounts(plan) for plan, _ in group] for group in groups]
    names = sorted({name for group in amounts for each in group for name in each})
    rows, targets = [], []
    for group, own in zip(groups, amounts, strict=True):
        times = np.array([time for _, time in group])
        relative = np.array([[each.get(name, 0) for name in names] for each in own]) / (1000 * times[:, None])
        weights = (times.min() / times) ** 2
        # What counts is the order within a group, so its common error weighs less.
        rows.append((relative - 0.7 * np.average(relative, axis=0, weights=weights)) * weights[:, None])
        targets.append(0.3 * weights)
    fitted, _ = nnls(np.concatenate(rows), np.concatenate(targets))
    return {name: float(f"{value:.3g}") for name, value in zip(names, fitted, strict=True) if value}


def _amounts(plan: Plan) -> dict[str, float]:
    bound = max(plan.bounds(), key=lambda each: each.linear_time)
    return {
        name: amount * bound.visits * (bound.busy_blocks if name.endswith("crowding") else 1)
        for name, amount in cost.terms(bound.tiling).items()
    }


if __name__ == "__main__":
    main()
