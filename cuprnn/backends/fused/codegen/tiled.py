"""What the tiled loop needs to know of a cell beyond its header, which `tiles.cuh` describes."""

from collections.abc import Sequence

from cuprnn._compiler.pieces import Piece
from cuprnn.backends.fused.codegen import feeds as feeding
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import is_zero
from cuprnn.backends.fused.codegen.cell import CellCode
from cuprnn.backends.fused.plan import padded

MMA_TYPES = {"float16": "k16.f32.f16.f16", "bfloat16": "k16.f32.bf16.bf16", "tf32": "k8.f32.tf32.tf32"}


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
    used, waiting = set(), code.blocks.forward_roots
    while waiting:
        if (piece := _if_live(waiting.pop())) not in used:
            used.add(piece)
            waiting += piece.args if piece.op != "product" else ()
    return [index for index, piece in enumerate(code.blocks.states) if piece not in used]


def header(
    code: CellCode, precision: str, units: int, feeds: feeding.Feeds | None, slots: Sequence[int], dense: bool
) -> str:
    """The cell's, and what follows it. `slots` are the operand's, if it is read from the tape."""
    recurrent = range(code.phases.accumulator_blocks)
    of_x = [block for block, (_, width) in enumerate(feeds.columns) if width] if feeds else []
    # Each part has its own MMAs, so that no zeros are multiplied.
    parts = {
        "X_ALONE": [block for block in of_x if block not in recurrent],
        "BOTH": [block for block in of_x if block in recurrent],
        "OPERAND_ALONE": [block for block in recurrent if block not in of_x],
    }
    order = [block for blocks in parts.values() for block in blocks]
    idle = sum(1 << index for index in idle_blocks(code)) if dense else 0
    return code.header + "\n".join([
        *feeding.header(code, feeds, padded(feeds.depth) if feeds else 0),
        *scalar.constants(ON_TAPE=bool(slots), IDLE=idle),
        *scalar.constants(**{f"{name}_BLOCKS": len(blocks) for name, blocks in parts.items()}),
        *scalar.table("int", "operand_slot", [[slot] for slot in slots]),
        *scalar.table("int", "block_at", [[block] for block in order]),
        *scalar.table("int", "place_of", [[order.index(block)] for block in range(len(order))]),
        *(line for name, own in parts.items() for line in _wgmma(name, precision, units * (len(own) or 1))),
        "",
    ])  # fmt: skip


def _wgmma(name: str, precision: str, columns: int) -> list[str]:
    count, transposes = columns // 2, ", 0, 0" * (precision != "tf32")
    sums = ", ".join(f"%{number}" for number in range(count))
    mma = f"wgmma.mma_async.sync.aligned.m64n{columns}{MMA_TYPES[precision]}"
    return [
        f'#define {name}_TEXT "{{.reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0; {mma} " \\',
        f'  "{{{sums}}}, %{count}, %{count + 1}, adds, 1, 1{transposes};}}"',
        f"#define {name}_SUMS(sums) " + ", ".join(f'"+f"(sums[{number}])' for number in range(count)),
    ]


def _if_live(piece: Piece) -> Piece:
    while piece.op == "where" and piece.args[0].kind == "live":
        piece = piece.args[1]
    return piece
