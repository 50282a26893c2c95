"""How the input GEMM joins the recurrent one, in a loop that multiplies x itself."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from cuprnn._compiler.graph import walk
from cuprnn._compiler.pieces import Piece
from cuprnn._compiler.stages import View
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import Blocks
from cuprnn.backends.fused.codegen.cell import CellCode


class Feeds(NamedTuple):
    """
    Attributes:
        matrix: (depth, columns).
        columns: For each block of sums, the first column and the width of its part of `matrix`.
        slots: The fields of a `FeedSlot` for each feed's slot.
    """

    matrix: View
    depth: int
    columns: list[tuple[int, int]]
    slots: list[tuple[int, bool]]


def feeds_of(code: CellCode, matrix: View, depth: int, starts: Sequence[int]) -> Feeds | None:
    """`starts` are the slots' first columns in `matrix`. `None` unless a step has one GEMM, of no feed."""
    blocks, phases = code.blocks, code.phases
    if len(phases.operands) != 1:
        return None
    if any(piece.kind == "feed" for piece in walk(each[0] for each in phases.operands[0] if each)):
        return None
    columns, slots, partners = [(0, 0)] * phases.accumulator_blocks, [], _shared_sums(blocks)
    for piece, slot in blocks.feed_slots.items():
        own = starts[slot], piece.width
        if piece in partners:
            columns[phases.places[partners[piece]][1]] = own
        else:
            columns.append(own)
        slots.append((-1 if piece in partners else len(columns) - 1, piece in blocks.saved))
    return Feeds(matrix, depth, columns, slots)


def header(code: CellCode, feeds: Feeds | None, inputs: int) -> list[str]:
    """`inputs` is the pitch of x, or 0 if the loop does not read it."""
    view, depth, columns, slots = feeds or (View("", 0, (0, 0)), 0, [], [])
    parts = [[0, view.moved(1, first).offset, *view.strides, depth, width] for first, width in columns]
    without_feed = sum(1 << block for block, (_, width) in enumerate(columns) if not width)
    blocks = len(columns) or max(1, code.phases.accumulator_blocks)
    return [
        *scalar.constants(INPUTS=inputs, BLOCKS=blocks, WITHOUT_FEED=without_feed),
        *scalar.table("MatrixBlock", "feed_block", parts),
        *scalar.table("FeedSlot", "feed_slot", slots),
    ]


def _shared_sums(blocks: Blocks) -> dict[Piece, Piece]:
    """Pairs of a feed and a product of which nothing is seen but their sum, so that they can share it."""
    roots = blocks.forward_roots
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
