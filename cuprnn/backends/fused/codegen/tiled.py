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
    blocks = len(feeds.columns) if feeds else code.phases.accumulator_blocks
    idle = sum(1 << index for index in idle_blocks(code)) if dense else 0
    count, transposes = units * blocks // 2, ", 0, 0" * (precision != "tf32")
    sums = ", ".join(f"%{number}" for number in range(count))
    mma = f"wgmma.mma_async.sync.aligned.m64n{units * blocks}{MMA_TYPES[precision]}"
    return code.header + "\n".join([
        *feeding.header(code, feeds, padded(feeds.depth) if feeds else 0),
        *scalar.constants(ON_TAPE=bool(slots), IDLE=idle),
        *scalar.table("int", "operand_slot", [[slot] for slot in slots]),
        f'#define WGMMA_TEXT "{{.reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0; {mma} " \\',
        f'  "{{{sums}}}, %{count}, %{count + 1}, adds, 1, 1{transposes};}}"',
        "#define WGMMA_SUMS(sums) " + ", ".join(f'"+f"(sums[{number}])' for number in range(count)),
        "",
    ])  # fmt: skip


def _if_live(piece: Piece) -> Piece:
    while piece.op == "where" and piece.args[0].kind == "live":
        piece = piece.args[1]
    return piece
