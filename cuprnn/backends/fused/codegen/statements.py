"""`Statements`: pieces as C++, in an order that needs few exchanges between threads."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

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
    awaited_round: int

    def new_name(self) -> str: ...

    def read(self, piece: Piece, step: str) -> str | None: ...


class Store(NamedTuple):
    """A statement that writes a piece to memory, with {} for its name."""

    piece: Piece
    text: str


class Statements:
    """Straight-line code for one of an iteration's two steps.

    Args:
        given: Expressions for the pieces that it starts from.
        stores: What it is to write, if the sequence has this step.
        is_sent: The operand of its first GEMM is under way already.
    """

    def __init__(
        self,
        code: Pass,
        step: str,
        given: Mapping[Piece, str],
        stores: Iterable[Store] = (),
        is_sent: bool = False,
    ) -> None:
        self.step, self.lines, self.names = step, list[str](), dict[Piece, str]()
        self._code, self._given, self._stores, self._is_sent = code, given, list(stores), is_sent

    def compute(self, roots: Iterable[Piece], later: Iterable[Piece]) -> None:
        """All that can be done comes before each exchange, and the reductions of `later` join in."""
        roots, later = list(roots), list(later)
        # But a GEMM in the middle of the cell starts at once, since that takes the fewest registers.
        while rounds := self._middle_rounds(roots):
            self._multiply_in_middle(rounds, roots, later)
        while waiting := self._compute_ready(roots):
            totals = [piece for piece in self._ready_exchanges([*roots, *later]) if piece.op != "product"]
            if any(piece in totals for piece in waiting):
                self._reduce(sorted(totals, key=lambda piece: piece not in waiting)[:_MOST_TOTALS])
            else:
                self.lines += self._pinned_noise()
                self._receive(self._code.awaited_round, "io.receive()")

    def ready_stores(self) -> list[str]:
        """Those whose pieces are computed. Each is given out once."""
        ready = [
            store.text.format(self.names[store.piece]) for store in self._stores if store.piece in self.names
        ]
        self._stores = [store for store in self._stores if store.piece not in self.names]
        return ready

    def store_if_exists(self) -> None:
        if stores := self.ready_stores():
            self.lines += scalar.function(f"if ({self.step}.exists())", stores)

    def operand(self, number: int) -> str:
        blocks = self._code.phases.operands[number]
        parts = (f"io.template real_part<{b[1]}>({self.names[b[0]]})" if b else "0" for b in blocks)
        return "{" + ", ".join(parts) + "}"

    def _args(self, piece: Piece) -> tuple[Piece, ...]:
        is_received = self._is_sent and piece in self._code.phases.places and self._is_awaited(piece)
        is_leaf = piece in self.names or piece in self._given or is_received or self._is_recalled(piece)
        return () if is_leaf else piece.args

    def _is_awaited(self, product: Piece) -> bool:
        return self._code.phases.places[product][0] == self._code.awaited_round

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
        """The blocks that are computed by now and needed later, but for parameters and products."""
        blocks = self._code.blocks
        roots = [*blocks.dstates, *blocks.gradient_vectors] if self._code.backward else blocks.new_states
        roots = [*roots, *(store.piece for store in self._stores)]
        needed = {*roots, *(arg for piece in self._below(roots) for arg in self._args(piece))}
        alive = needed & self.names.keys()
        return sum(piece.width > 0 and piece.kind != "vector" and piece.op != "product" for piece in alive)

    def _is_ready(self, piece: Piece) -> bool:
        return all(arg in self.names for arg in self._args(piece))

    def _middle_rounds(self, roots: list[Piece]) -> list[int]:
        products = (
            piece for piece in self._below(roots) if piece.op == "product" and self._is_exchange(piece)
        )
        return sorted({self._code.phases.places[piece][0] for piece in products} - {self._code.awaited_round})

    def _multiply_in_middle(self, rounds: list[int], roots: list[Piece], later: list[Piece]) -> None:
        """The first of these. While its operand travels, the stores run and the next one's is begun."""
        operand, *others = ([each[0] for each in self._code.phases.operands[n] if each] for n in rounds[:2])
        self.compute(operand, [*roots, *later])
        self.lines.append(f"io.template send<{rounds[0]}>({self.operand(rounds[0])});")
        self._compute_ready(others[0] if others else roots)
        self._compute_ready([store.piece for store in self._stores if self._waits_for_nothing(store.piece)])
        self.store_if_exists()
        self._receive(rounds[0], f"io.template receive<{rounds[0]}>()")
        self._code.most_alive = max(self._code.most_alive, self._count_alive())

    def _waits_for_nothing(self, piece: Piece) -> bool:
        return not any(map(self._is_exchange, self._below([piece])))

    def _receive(self, number: int, call: str) -> None:
        name, places = self._code.new_name(), self._code.phases.places
        self.lines.append(f"const auto {name} = {call};")
        self.names |= {piece: f"{name}[{block}]" for piece, (own, block) in places.items() if own == number}
