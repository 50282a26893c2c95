"""The layers of a stack run side by side, each one chunk of steps behind the one that feeds it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cuprnn._compiler.graph import ROWS
from cuprnn.backends.affine import Number
from cuprnn.backends.passes.ir import SCANS, WINDOW, Op, Pass, buffers_of

# A wave goes stage by stage, so that a chunk is read before the next one overwrites it.
_STAGES = ("input_gemm", "time_loop", "merge", "split", "time_loop_backward", "dx_gemm", "unpack")


class Chunk(NamedTuple):
    """The steps that a layer takes in one wave."""

    first: Number
    steps: Number


def as_wavefront(old: Pass, chunk: int, whole_first_gemm: bool, in_turn: bool = False) -> Pass:
    """For one direction and a dense batch. Scans stay in turn, since they take all steps at once.

    Args:
        whole_first_gemm: The first layer's feeds have room for all steps anyway, and so need no waves.
        in_turn: Forward's layers do not fit side by side. Each then ends its chunk before the next one
            starts, so that they can share the room for their feeds.
    """
    if any(op.kind in SCANS for op in old.ops):
        return old

    def is_in_waves(op: Op) -> bool:
        if op.kind == "input_gemm" and op.layer == 0:
            return not whole_first_gemm
        return op.kind in _STAGES and not (op.kind == "dx_gemm" and op.writes["dx"].home == "caller")

    def place_of(op: Op) -> tuple[int, ...]:
        return -op.layer * in_turn, _STAGES.index(op.kind), op.layer

    inner = sorted(filter(is_in_waves, old.ops), key=place_of)
    others = [op for op in old.ops if not is_in_waves(op)]
    after = [op for op in others if op.kind in ("dx_gemm", "dw_gemm")]
    before = [op for op in others if op.kind not in ("dx_gemm", "dw_gemm")]
    only_inside = set(buffers_of(inner)) - set(buffers_of(others))
    windows = [each for each in only_inside if (each.rows, each.home) == (ROWS, "workspace")]
    new = old.with_ops([*before, Op("wavefront", inner=tuple(inner), chunk=chunk), *after])
    return new.renamed({each: replace(each, rows=WINDOW) for each in windows})


def waves(steps: int, chunk: int, layers: int) -> Iterator[tuple[int, int, int]]:
    """Each wave's number, the last layer that has started, and the one that ends, or −1.

    Layers count from the one that leads.
    """
    chunks = -(-steps // chunk)
    return ((wave, min(wave, layers - 1), max(wave - chunks + 1, -1)) for wave in range(chunks + layers - 1))


def chunks_of(
    described: Pass, chunk: int, steps: Number, wave: Number, started: int, ending: int
) -> dict[int, Chunk]:
    """Those of the layers that run in one of `waves`."""
    spec, backward, found = described.task.spec, described.signature.backward, {}
    for place in range(max(ending, 0), started + 1):
        done = (wave - place) * chunk
        count = steps - done if place == ending else chunk
        first = steps - done - count if spec.reverse != backward else done
        found[spec.num_layers - 1 - place if backward else place] = Chunk(first, count)
    return found
