// What needs other threads: the recurrent GEMM and the row reductions.
#pragma once

#include "persistent/accumulators.cuh"
#include "persistent/feeder.cuh"
#include "persistent/inputs.cuh"
#include "persistent/operand.cuh"
#include "persistent/row_totals.cuh"
#include "persistent/weight_sums.cuh"

using OwnFeeder = Either<FEEDS_INSIDE, Feeder, NoFeeder>;
using OwnSums = Either<SUMS_INSIDE, WeightSums, NoWeightSums>;

// Warps that run the cell `send` an operand, and `receive` the product that `multiply` makes of it.
class Gemm {
 public:
  struct Shared {
    Matrix::Shared matrix;
    OperandChannel::Shared operand;
    AccumulatorChannel::Shared accumulators;
    Roles::Shared roles;
    OwnFeeder::Shared feeder;
    OwnSums::Shared sums;
  };

  INLINE Gemm(const Coords& coords, Shared& shared)
      : roles(coords, shared.roles),
        matrix(coords, shared.matrix),
        operands(coords, shared.operand),
        accumulators(coords, shared.accumulators),
        feeder(coords, shared.feeder),
        sums(coords, shared.sums) {}

  INLINE void start(const Coords& coords) {
    if (coords.has_cell && INTERLEAVED && coords.thread < CELL_THREADS) roles.signal_go();
    if (coords.runs_mma && SPLIT_K > 1) roles.signal_accumulators();
  }

  INLINE void move_to(const Iteration& iteration) {
    tile = iteration.tile;
    if constexpr (INTERLEAVED)
      turn = iteration.first() ? -1
             : BACKWARD        ? iteration.count * LOOP_GEMMS - 1
                               : (iteration.count - 1) * LOOP_GEMMS;
  }

  INLINE void send(const Operand& operand) {
    operands.send(tile, turn + 1, operand);
    if constexpr (!INTERLEAVED) roles.signal_go();
    operands.tidy_up(tile, turn + 1);
  }

  INLINE void end_turn() { turn++; }

  INLINE void multiply(const Iteration& next) {
    constexpr bool OVERLAPS_CELL = SPECIALISED && INTERLEAVED;
    Accumulators own;
    const auto start = [&] { feeder.start(turn, matrix, own); };
    start();
    if constexpr (!OVERLAPS_CELL) roles.await_go();
    operands.multiply(tile, turn, matrix, own, start);
    if constexpr (INTERLEAVED) operands.acquire(turn);
    operands.look_ahead(next);
    if constexpr (OVERLAPS_CELL) roles.await_go();
    accumulators.send(own, roles);
    if constexpr (!INTERLEAVED) operands.acquire(turn);
    sums.add(turn - 1);
  }

  INLINE Sums receive() {
    const Sums product = accumulators.receive(roles);
    if constexpr (INTERLEAVED) roles.signal_go();
    return product;
  }

  // A further GEMM in the middle of the cell.
  INLINE Sums gemm(const Operand& operand) {
    send(operand);
    end_turn();
    multiply({});
    return receive();
  }

  INLINE void fetch_rows(const Iteration& later) const { feeder.fetch(later), sums.fetch(later); }
  INLINE void keep_gradient(int count, int slot, const Packed& words) const { sums.keep(count, slot, words); }

  // After a barrier for the whole block.
  INLINE void finish(const Iteration& last) { sums.add(last.length - 1), sums.store_all(); }

 private:
  Roles roles;
  Matrix matrix;
  OperandChannel operands;
  AccumulatorChannel accumulators;
  OwnFeeder feeder;
  OwnSums sums;
  int tile = 0, turn = -1;  // the last operand that was sent
};

// For a cell without a recurrent matrix, and for ONE_STEP. Backward, its GEMM then adds to the result.
struct NoGemm {
  struct Shared {};
  const Coords& coords;

  INLINE NoGemm(const Coords& coords, Shared&) : coords(coords) {}
  INLINE void start(const Coords&) {}
  INLINE void move_to(const Iteration& iteration) { sequence = coords.sequence(iteration); }
  INLINE void multiply(const Iteration&) {}
  INLINE void end_turn() {}
  INLINE void send(const Operand&) {}
  INLINE void fetch_rows(const Iteration&) const {}
  INLINE void keep_gradient(int, int, const Packed&) const {}
  INLINE void finish(const Iteration&) {}

  INLINE Sums receive() const {
    const Index size = coords.args.batch.sequences, row = coords.chain * size + sequence;
    Sums sums = {};
    if (!BACKWARD && coords.has_units && sequence < size)
      EACH(block, BLOCKS)
        sums[block] = load<Units>(coords.args.products + (row * PRODUCT_SPANS + product_span(block)) * PITCH +
                                  coords.unit);
    return sums;
  }

 private:
  int sequence;
};

using Recurrence = Either<(LOOP_GEMMS > 0), Gemm, NoGemm>;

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
