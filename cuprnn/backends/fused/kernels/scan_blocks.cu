// A scan's time loop in which a block owns a sequence, or a slice of one, from its first step to its last.
//
// No block waits for another. The states stay in shared memory, in two halves that take turns, and so do the
// step's small inputs, which are loaded one step ahead.
#include "scan/nests.cuh"

struct RowTeam : BlockTeam {
  const At own;

  static INLINE Word rows(Axis) { return 1; }
  INLINE At at(Axis, Word) const { return own; }
};

// The loads of each nest start before `work`, and are stored after it.
template <class Work> INLINE void while_fetching(const Io&, const At&, List<>, Work work) { work(); }

template <class Work, class Nest, class... Others>
INLINE void while_fetching(const Io& io, const At& at, List<Nest, Others...>, Work work) {
  const Word width = Nest::width(io), thread = BlockTeam::thread(Nest::FIRST_THREAD);
  Scalar values[Nest::ROUNDS][Nest::RESULTS];
  EACH(round, Nest::ROUNDS)
    if (thread + round * THREADS < width) Nest::values(io, at, thread + round * THREADS, 0, values[round]);
  while_fetching(io, at, List<Others...>{}, work);
  EACH(round, Nest::ROUNDS)
    if (thread + round * THREADS < width) Nest::put(io, at, thread + round * THREADS, values[round]);
}

CROWDED_KERNEL(time_loop, THREADS, SET_BLOCKS_PER_SM, Arguments) {
  const int sequences = args.batch.sequences, rank = block_index() / SLICES % sequences;
  const int chain = block_index() / SLICES / sequences;
  if (chain >= args.chains) return;
  const Io io(args, chain / int(args.directions), chain % int(args.directions), block_index() % SLICES);
  const int steps = args.batch.length(rank);
  const auto at = [&](int count) {
    const int own = at_least(0, at_most(steps - 1, count));
    return io.at(rank, io.from_the_end() ? at_least(0, steps - 1 - own) : own, count % 2);
  };

  At now = at(0);
  run_all(io, RowTeam{{}, now}, Enter{});
  if (steps) while_fetching(io, now, Ahead{}, [] {});
  sync_block();
#pragma unroll 1
  for (int count = 0; count < steps; count++) {
    const At next = at(count + 1);
    while_fetching(io, next, Ahead{}, [&] {
      run_levels(io, RowTeam{{}, now}, Levels{});
      run_all(io, RowTeam{{}, now}, LastLevel{});
    });
    sync_block();
    now = next;
  }
  run_all(io, RowTeam{{}, now}, Leave{});
}
