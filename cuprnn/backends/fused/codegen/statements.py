"""`Statements`: pieces as C++, in an order that needs few exchanges between threads."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from cuprnn._compiler.graph import walk
from cuprnn._compiler.operations import ELEMENTWISE
from cuprnn._compiler.pieces import Piece
from cuprnn.backends.fused.codegen import scalar
from cuprnn.backends.fused.codegen.blocks import EXCHANGES, Blocks, Phases

_MOST_TOTALS = 4  # that one exchange carries


class Pass(Protocol):
    """What both steps of an iteration share."""

    blocks: Blocks
    phases: Phases
    backward: bool
    exchanges: int
    most_alive: int

    def new_name(self) -> str: ...

    def read(self, piece: Piece, step: str) -> str | None: ...


class Statements:
    """Straight-line code for one of an iteration's two steps.

    Args:
        given: Expressions for the pieces that it starts from.
        is_sent: The operand of its first GEMM is under way already.
    """

    def __init__(self, code: Pass, step: str, given: Mapping[Piece, str], is_sent: bool = False) -> None:
        self.step, self.lines, self.names = step, list[str](), dict[Piece, str]()
        self._code, self._given, self._is_sent = code, given, is_sent

    def compute(self, roots: Iterable[Piece], later: Iterable[Piece]) -> None:
        """All that can be done comes before each exchange, and the reductions of `later` join in."""
        roots, later = list(roots), list(later)
        while waiting := self._compute_ready(roots):
            totals = [piece for piece in self._ready_exchanges([*roots, *later]) if piece.op != "product"]
            if any(piece in totals for piece in waiting):
                self._reduce(sorted(totals, key=lambda piece: piece not in waiting)[:_MOST_TOTALS])
            else:
                self._multiply(
                    min(self._code.phases.places[piece][0] for piece in waiting if piece.op == "product")
                )

    def operand(self, number: int) -> str:
        blocks = self._code.phases.operands[number]
        parts = (f"io.template real_part<{b[1]}>({self.names[b[0]]})" if b else "0" for b in blocks)
        return "{" + ", ".join(parts) + "}"

    def _args(self, piece: Piece) -> tuple[Piece, ...]:
        is_received = self._is_sent and piece in self._code.phases.places and self._is_awaited(piece)
        is_leaf = piece in self.names or piece in self._given or is_received or self._is_recalled(piece)
        return () if is_leaf else piece.args

    def _is_awaited(self, product: Piece) -> bool:
        phases = self._code.phases
        return phases.places[product][0] == (len(phases.operands) - 1 if self._code.backward else 0)

    def _is_recalled(self, piece: Piece) -> bool:
        return self._code.backward and piece in self._code.blocks.recalled

    def _below(self, roots: list[Piece]) -> list[Piece]:
        leaves = {piece for piece in walk(roots) if not self._args(piece)}
        return [piece for piece in walk(roots, leaves) if piece not in self.names]

    def _is_exchange(self, piece: Piece) -> bool:
        return piece.op in EXCHANGES and piece not in self._given and not self._is_recalled(piece)

    def _compute_ready(self, roots: list[Piece]) -> list[Piece]:
        """Returns the exchanges that are left."""
        waiting = []
        for piece in self._below(roots):
            if self._is_exchange(piece):
                waiting.append(piece)
            elif self._is_ready(piece):
                self._define(piece)
        return waiting

    def _ready_exchanges(self, roots: list[Piece]) -> list[Piece]:
        blocked, ready = set[Piece](), []
        for piece in self._below(roots):
            if not blocked.isdisjoint(self._args(piece)):
                blocked.add(piece)
            elif self._is_exchange(piece):
                blocked.add(piece)
                ready.append(piece)
        return ready

    def _define(self, piece: Piece) -> None:
        name = self.names[piece] = self._code.new_name()
        if (found := self._given.get(piece) or self._code.read(piece, self.step)) is not None:
            self.lines.append(f"const {'Units' if piece.width else 'float'} {name} = {found};")
            return
        assert piece.op in ELEMENTWISE
        value = scalar.call(piece.op, (self.names[arg] + "[u]" * bool(arg.width) for arg in piece.args))
        if piece.width:
            self.lines.append(f"Units {name}; EACH(u, WIDTH) {name}[u] = {value};")
        else:
            self.lines.append(f"const float {name} = {value};")

    def _reduce(self, totals: list[Piece]) -> None:
        self._compute_ready([arg for piece in totals for arg in piece.args])
        shares = []
        for piece in totals:
            parts = [
                f"io.template own_{piece.op}<{w}>({self.names[a]})"
                for a, w in zip(piece.args, piece.attribute, strict=True)
            ]
            shares.append(" + ".join(parts) if piece.op == "sum" else f"largest({', '.join(parts)})")
        name, maxima = self._code.new_name(), sum((piece.op == "max") << i for i, piece in enumerate(totals))
        self.lines += [
            f"float {name}[] = {{{', '.join(shares)}}};",
            f"io.template reduce_rows<{maxima}>({name});",
        ]
        self.names |= {piece: f"{name}[{i}]" for i, piece in enumerate(totals)}
        self._code.exchanges += 1

    def _pinned_noise(self) -> list[str]:
        """The compiler would draw it after the wait for the GEMM, and so delay the next one."""
        noisy = [
            p for p in self.names if p.width and any(each.op == "uniform" for each in walk([p], self._given))
        ]
        used = {arg for piece in noisy for arg in piece.args}
        pinned = [] if self._code.backward else [p for p in noisy if p not in used and p.args]
        return [f"pin({self.names[p]});" for p in pinned]

    def _count_alive(self) -> int:
        """The blocks that are computed by now and needed later, but for the parameters'."""
        blocks = self._code.blocks
        roots = blocks.backward_roots if self._code.backward else blocks.forward_roots
        waiting = (
            piece for piece in self._below(roots) if piece.op != "product" or not self._is_ready(piece)
        )
        needed = {*roots, *(arg for piece in waiting for arg in self._args(piece))}
        return sum(piece.width > 0 and piece.kind != "vector" for piece in needed & self.names.keys())

    def _is_ready(self, piece: Piece) -> bool:
        return all(arg in self.names for arg in self._args(piece))

    def _multiply(self, number: int) -> None:
        phases, name = self._code.phases, self._code.new_name()
        own = {piece: block for piece, (phase, block) in phases.places.items() if phase == number}
        if self._is_sent and self._is_awaited(next(iter(own))):
            self.lines += [*self._pinned_noise(), f"const auto {name} = io.receive();"]
        else:
            operand = [each[0] for each in phases.operands[number] if each]
            self.compute(operand, operand)
            self._code.most_alive = max(self._code.most_alive, self._count_alive())
            self.lines.append(f"const auto {name} = io.template gemm<{number}>({self.operand(number)});")
        self.names |= {piece: f"{name}[{block}]" for piece, block in own.items()}
