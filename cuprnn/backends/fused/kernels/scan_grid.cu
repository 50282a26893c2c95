// A scan's time loop in which all blocks share each step. It is a list of phases, with a barrier between them.
//
// A phase is GEMMs, or nests that are spread over the grid, or levels of nests in which a block takes whole rows.
// The states lie in global memory, in two halves that take turns.
template <class... Gemms> struct Multiply {};
template <class... Nests> struct Spread {};
template <class... Levels> struct ByRow {};

#include "scan/gemm.cuh"

constexpr int BLOCKS = SET_BLOCKS, ROWS_AT_ONCE = SET_ROWS_AT_ONCE;

// A block's rows lie BLOCKS apart, from `first` to below `end`.
struct RowsTeam : BlockTeam {
  const Io& io;
  const int first, end, time, parity;

  INLINE Word rows(Axis) const { return ROWS_AT_ONCE == 1 ? 1 : at_most(ROWS_AT_ONCE, ceil_div(end - first, BLOCKS)); }
  INLINE At at(Axis, int slot) const {
    At own = io.at(first + slot * BLOCKS, time, parity);
    own.slot = slot;
    return own;
  }
};

struct GridTeam {
  using Count = Word;
  const Io& io;
  const int count, time, parity;

  static INLINE Word block() { return HAS_CHAINS ? Word(block_index()) % BLOCKS : block_index(); }
  static INLINE Word threads() { return BLOCKS * THREADS; }
  static INLINE Word thread(Word first) { return thread_in_grid(block(), BLOCKS, first); }
  INLINE Word rows(Axis kept) const { return kept == Axis::none ? 1 : count; }
  INLINE At at(Axis, int rank) const { return io.at(rank, time, parity); }

  template <class... Nests> INLINE void run(Spread<Nests...>) const { run_all(io, *this, List<Nests...>{}); }

  template <class... Gemms> INLINE void run(Multiply<Gemms...>) const {
    (Product<Gemms>(io, block(), BLOCKS).run(at(Axis::rows, 0), count), ...);
  }

  template <class... Levels> INLINE void run(ByRow<Levels...>) const {
#pragma unroll 1
    for (int rank = block(); rank < count; rank += ROWS_AT_ONCE * BLOCKS)
      run_levels(io, RowsTeam{{}, io, rank, count, time, parity}, List<Levels...>{});
  }

  template <class Sync, class First, class... Others> INLINE void run_phases(List<First, Others...>, Sync sync) const {
    run(First{});
    ((sync(), run(Others{})), ...);
  }
};

template <class Phase> INLINE void load_resident(const Io&, Phase) {}
template <class... Gemms> INLINE void load_resident(const Io& io, Multiply<Gemms...>) {
  (Product<Gemms>(io, GridTeam::block(), BLOCKS).load_resident(), ...);
}
template <class... Each> INLINE void load_resident(const Io& io, List<Each...>) { (load_resident(io, Each{}), ...); }

// After its last step, each sequence's state lies in the half that its own number of steps gives.
struct EndingTeam : GridTeam {
  INLINE At at(Axis, int rank) const {
    return io.at(rank, 0, (io.from_the_end() ? io.args.batch.steps : io.args.batch.length(rank)) % 2);
  }
};

KERNEL(time_loop, THREADS, Arguments) {
  const Batch& batch = args.batch;
  const int chain = block_index() / BLOCKS, sequences = batch.sequences;
  const Io io(args, chain / int(args.directions), chain % int(args.directions));
  const auto sync = [&] { sync_blocks(args.arrivals + chain, BLOCKS); };

  load_resident(io, Phases{});
  // Both halves, since a sequence that has not started yet is not written.
  EACH(parity, 2) run_all(io, GridTeam{io, sequences, 0, parity}, Enter{});
  sync();
#pragma unroll 1
  for (int count = 0; count < batch.steps; count++) {
    const int time = io.from_the_end() ? batch.steps - 1 - count : count;
    GridTeam{io, batch.first_row(time + 1) - batch.first_row(time), time, count % 2}.run_phases(Phases{}, sync);
    // A block that ends a step on a row, and starts the next on the same, waits for no other.
    if (!SET_ENDS_BY_ROW || count + 1 == batch.steps) sync();
  }
  run_all(io, EndingTeam{{io, sequences}}, Leave{});
}
