"""What the tiled loop needs to know of a cell beyond its header, which `tiles.cuh` describes."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cuprnn._compiler.pieces import Piece
from cuprnn._compiler.stages import Store, View
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import Blocks, is_zero, walk
from cuprnn.backends.fused.codegen.cell import CellCode
from cuprnn.backends.fused.plan import padded

MMA_TYPES = {"float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16", "tf32": "k8.f32.tf32.tf32"}


class Feeds(NamedTuple):
    """How the input GEMM joins the recurrent one.

    Attributes:
        matrix: (inputs, columns).
        columns: For each block of sums, the first column and the width of its part of `matrix`.
        slots: The fields of a `FedSlot` for each feed's slot.
    """

    matrix: View
    inputs: int
    columns: list[tuple[int, int]]
    slots: list[tuple[int, bool]]


def _shared_sums(blocks: Blocks) -> dict[Piece, Piece]:
    """Pairs of a feed and a product of which nothing is seen but their sum, so that they can share it."""
    roots = _forward_roots(blocks)
    pieces = walk(roots)
    uses = collections.Counter([*roots, *(arg for piece in pieces for arg in piece.args)])
    terms: dict[Piece, list[Piece]] = {}
    partners: dict[Piece, Piece] = {}
    for piece in pieces:
        own = [piece]
        if piece.op == "add":
            own = [
                term
                for arg in piece.args
                if uses[arg] == 1 and arg.width == piece.width
                for term in terms[arg]
            ]
        feeds, products = [p for p in own if p.kind == "feed"], [p for p in own if p.op == "product"]
        pairs = dict(zip(feeds, products, strict=False))
        partners |= pairs
        terms[piece] = feeds[len(pairs) :] + products[len(pairs) :]
    return partners


def feeds_of(code: CellCode, gemm: Store) -> Feeds | None:
    """`gemm` computes all feeds. `None` unless that is straight from x, and the operand needs none."""
    blocks, phases = code.blocks, code.phases
    x, matrix = (gemm.sources[arg] for arg in gemm.node.args)
    sent = walk(each[0] for each in phases.operands[0] if each)
    if x.buffer != "x" or gemm.target.buffer != "slots" or any(piece.kind == "feed" for piece in sent):
        return None
    columns, slots, partners = [(0, 0)] * phases.accumulator_blocks, [], _shared_sums(blocks)
    for piece, slot in blocks.feed_slots.items():
        own = slot * padded(blocks.hidden), piece.width
        if piece in partners:
            columns[phases.places[partners[piece]][1]] = own
        else:
            columns.append(own)
        slots.append((-1 if piece in partners else len(columns) - 1, piece in blocks.saved))
    return Feeds(matrix, gemm.node.args[0].width, columns, slots)


def operand_slots(code: CellCode) -> list[int]:
    """Where backward leaves each block of its operand on the tape. Empty unless all are there."""
    slots = {(piece, width): number for piece, number, width in code.blocks.gradient_slots}
    operand = code.phases.operands[0]
    found = [slots[block] for block in operand if block in slots]
    return found if code.backward and len(found) == len(operand) else []


def idle_blocks(code: CellCode) -> list[int]:
    """The carried blocks that matter only where a step is skipped, such as an LSTM's h."""
    if code.backward:
        return [index for index, piece in enumerate(code.waiting) if is_zero(_if_live(piece))]
    used, waiting = set(), _forward_roots(code.blocks)
    while waiting:
        if (piece := _if_live(waiting.pop())) not in used:
            used.add(piece)
            waiting += piece.args if piece.op != "product" else ()
    return [index for index, piece in enumerate(code.blocks.states) if piece not in used]


def header(
    code: CellCode, precision: str, units: int, feeds: Feeds | None, slots: Sequence[int], dense: bool
) -> str:
    """The cell's, and what follows it. `slots` are the operand's, if it is read from the tape."""
    parts, blocks = [], code.phases.accumulator_blocks
    if feeds:
        view, blocks = feeds.matrix, len(feeds.columns)
        parts = [
            [0, view.moved(1, first).offset, *view.strides, feeds.inputs, width]
            for first, width in feeds.columns
        ]
    idle = sum(1 << index for index in idle_blocks(code)) if dense else 0
    count, transposes = units * blocks // 2, ", 0, 0" * (precision != "tf32")
    sums = ", ".join(f"%{number}" for number in range(count))
    mma = f"wgmma.mma_async.sync.aligned.m64n{units * blocks}{MMA_TYPES[precision]}"
    return code.header + "\n".join([
        *scalar.constants(INPUTS=feeds.inputs if feeds else 0, BLOCKS=blocks, ON_TAPE=bool(slots), IDLE=idle),
        *scalar.table("MatrixBlock", "feed_block", parts),
        *scalar.table("FedSlot", "fed_slot", feeds.slots if feeds else []),
        *scalar.table("int", "operand_slot", [[slot] for slot in slots]),
        f'#define WGMMA_TEXT "{{.reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0; {mma} " \\',
        f'  "{{{sums}}}, %{count}, %{count + 1}, adds, 1, 1{transposes};}}"',
        "#define WGMMA_SUMS(sums) " + ", ".join(f'"+f"(sums[{number}])' for number in range(count)),
        "",
    ])  # fmt: skip


def _forward_roots(blocks: Blocks) -> list[Piece]:
    return [*blocks.new_states, *itertools.chain(*blocks.shown), *blocks.saved, *blocks.operand_slots]


def _if_live(piece: Piece) -> Piece:
    while piece.op == "where" and piece.args[0].kind == "live":
        piece = piece.args[1]
    return piece
