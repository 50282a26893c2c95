// One level of a scan's nests before or after its time loop, for all steps at once. Its GEMMs go to cuBLAS.
#include "scan/nests.cuh"

struct OuterTeam {
  using Count = Index;
  const Io& io;

  INLINE Word threads() const { return io.args.blocks * THREADS; }
  INLINE Word thread(Word first) const {
    return thread_in_grid(block_index() % int(io.args.blocks), io.args.blocks, first);
  }

  INLINE Word rows(Axis axis) const {
    return axis == Axis::rows ? io.args.rows : axis == Axis::none ? 1 : io.args.batch.sequences;
  }

  INLINE Word summed(Axis axis, const At& at) const {
    return axis == Axis::steps ? io.args.batch.length(at.rank) : rows(axis);
  }

  INLINE At at(Axis axis, int index) const {
    if (axis != Axis::rows) return io.at(index, 0);
    const Batch& batch = io.args.batch;
    int time = index / int(batch.sequences);
    // Step t has at most B rows, so it is the last that starts at or before this one.
    if (LOOKS_UP_ROWS && batch.offsets)
      for (int most = batch.steps - 1; time < most;) {
        const int middle = (time + most + 1) / 2;
        batch.offsets[middle] <= index ? time = middle : most = middle - 1;
      }
    const int rank = LOOKS_UP_ROWS ? index - batch.first_row(time) : 0;
    return {index, time, rank, batch.caller(rank)};
  }

  INLINE At along(Axis axis, const At& own, int index) const {
    return axis == Axis::steps ? io.at(own.rank, index) : at(axis, index);
  }
};

template <class... Levels> INLINE void run_stage(const Io& io, List<Levels...>) {
  int stage = 0;
  ((stage++ == io.args.stage ? run_all(io, OuterTeam{io}, Levels{}) : void()), ...);
}

// `directions` are those of this launch.
CROWDED_KERNEL(outer, THREADS, 2, Arguments) {
  const int chain = block_index() / int(args.blocks), directions = args.directions;
  run_stage(Io(args, chain / directions, chain % directions + int(args.first_direction)), Stages{});
}
