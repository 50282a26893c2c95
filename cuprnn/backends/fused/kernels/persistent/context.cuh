// What needs other threads: the recurrent GEMM and the row reductions.
#pragma once

#include "accumulators.cuh"
#include "inputs.cuh"
#include "operand.cuh"
#include "row_totals.cuh"

// Warps that run the cell `send` an operand, and `receive` the product that `multiply` makes of it.
class Gemm {
 public:
  struct Shared {
    Matrix::Shared matrix;
    OperandChannel::Shared operand;
    AccumulatorChannel::Shared accumulators;
    Roles::Shared roles;
  };

  INLINE Gemm(const Coords& coords, Shared& shared)
      : roles(coords, shared.roles),
        matrix(coords, shared.matrix),
        operands(coords, shared.operand),
        accumulators(coords, shared.accumulators) {}

  INLINE void start(const Coords& coords) {
    if (coords.has_cell && INTERLEAVED && coords.thread < CELL_THREADS) roles.signal_go();
    if (coords.runs_mma && SPLIT_K > 1) roles.signal_accumulators();
  }

  INLINE void move_to(const Visit& visit) {
    tile = visit.tile;
    if constexpr (INTERLEAVED)
      turn = visit.first() ? -1 : BACKWARD ? visit.count * GEMMS - 1 : (visit.count - 1) * GEMMS;
  }

  INLINE void send(const Operand& operand) {
    operands.send(tile, turn + 1, operand);
    if constexpr (!INTERLEAVED) roles.signal_go();
    operands.tidy_up(tile, turn + 1);
  }

  INLINE void end_turn() { turn++; }

  INLINE void multiply(const Visit& next) {
    constexpr bool OVERLAPS_CELL = SPECIALISED && INTERLEAVED;
    if constexpr (!OVERLAPS_CELL) roles.await_go();
    Accumulators own;
    operands.multiply(tile, turn, matrix, own);
    if constexpr (INTERLEAVED) operands.acquire(turn);
    operands.look_ahead(next);
    if constexpr (OVERLAPS_CELL) roles.await_go();
    accumulators.send(own, roles);
    if constexpr (!INTERLEAVED) operands.acquire(turn);
  }

  INLINE Product receive() {
    const Product product = accumulators.receive(roles);
    if constexpr (INTERLEAVED) roles.signal_go();
    return product;
  }

  // A further GEMM in the middle of the cell.
  INLINE Product gemm(const Operand& operand) {
    send(operand);
    end_turn();
    multiply({});
    return receive();
  }

 private:
  Roles roles;
  Matrix matrix;
  OperandChannel operands;
  AccumulatorChannel accumulators;
  int tile = 0, turn = -1;  // the last operand that was sent
};

// For a cell without a recurrent matrix.
struct NoGemm {
  struct Shared {};
  INLINE NoGemm(const Coords&, Shared&) {}
  INLINE void start(const Coords&) {}
  INLINE void move_to(const Visit&) {}
  INLINE void multiply(const Visit&) {}
  INLINE void end_turn() {}
};

using Recurrence = Either<(GEMMS > 0), Gemm, NoGemm>;

struct Context : Recurrence {
  struct Shared {
    Recurrence::Shared recurrence;
    Stage stages[STAGES];
    RowTotals::Shared totals;
  };
  static_assert(sizeof(Shared) <= SET_SHARED_BYTES);

  const Coords& coords;
  RowTotals totals;

  INLINE explicit Context(const Coords& coords, Shared& shared = shared_memory<Shared>())
      : Recurrence(coords, shared.recurrence), coords(coords), totals(coords, shared.totals) {
    Roles::sync_peers();
    start(coords);
  }
};
