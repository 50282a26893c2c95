// The time loop for any cell, type and card: each step is a few stages, with a barrier after each.
//
// Every value goes through memory. The states are buffers 0 to STATES − 1, each (2, B, width): a step reads
// one half and writes the other.
#include "hash.cuh"
#include "stores.cuh"
// After the generated header, which gives it STATES.
#include "states.cuh"

struct Arguments {
  Batch batch;
  Noise noise;
  States states;
  Buffers buffers;
  Index directions, reversed, layer;
  Index blocks;     // for each member and direction
  Index* arrivals;  // (E·D,) zeros
};

// One step.
struct Io : BufferIo {
  const Arguments& args;
  const Word key;
  const int time, first_row, rows;
  const Index old_row, new_row;  // where the two halves of a state start

  INLINE Index size(int) const { return rows; }
  INLINE Scalar dropout_scale() const { return args.noise.recurrent_scale; }
  INLINE Scalar zoneout() const { return args.noise.zoneout; }

  INLINE Scalar flag(int buffer, Index sequence, Flag which) const {
    return (start<Word>(buffer)[first_row + sequence] & which) != 0;
  }

  INLINE Word noise_row(int purpose, int sequence) const {
    return args.noise.of_row(key, direction, purpose, time, args.batch.caller(sequence));
  }

  INLINE Scalar hits(int purpose, int sequence, int column) const {
    return args.noise.hits(noise_row(purpose, sequence), purpose, column);
  }

  INLINE Scalar uniform(int purpose, int sequence, int column) const {
    return Noise::uniform(noise_row(purpose, sequence), column);
  }
};

KERNEL(time_loop, THREADS, Arguments) {
  const Batch& batch = args.batch;
  const int blocks = args.blocks, block = block_index() % blocks, chain = block_index() / blocks;
  const BufferIo own = {args.buffers, chain / int(args.directions), chain % int(args.directions)};
  const bool from_the_end = (own.direction || args.reversed) != BACKWARD;
  const Word key = args.noise.key(own.member, args.layer);

  // Calls `use(state, sequence, the element in the first half, the size of a half, its place in the
  // caller's)`.
  const auto for_states = [&](auto use) {
    EACH(state, STATES) {
      const int width = state_width(state).columns;
      const Index half = batch.sequences * width;
      for (Index i = block * THREADS + thread_index(); i < half; i += blocks * THREADS) {
        const int sequence = i / width, level = args.layer * args.directions + own.direction;
        const Index at = args.states.row(batch, own.member, level, sequence) * width + i % width;
        use(state, sequence, own.start<Scalar>(state) + i, half, at);
      }
    }
  };

  // Both halves, since a sequence that has not started yet is not written.
  for_states([&](int state, int, Scalar* value, Index half, Index at) {
    value[0] = value[half] = args.states.read(state, at);
  });
  sync_blocks(args.arrivals + chain, blocks);
  for (int count = 0; count < batch.steps; count++) {
    const int time = from_the_end ? batch.steps - 1 - count : count, first_row = batch.first_row(time);
    const Index old_row = count % 2 * batch.sequences;
    const Io io = {own,       args,
                   key,       time,
                   first_row, batch.first_row(time + 1) - first_row,
                   old_row,   batch.sequences - old_row};
    for (int stage = 0; stage < STAGES; stage++) {
      run_stage(io, stage, block, blocks);
      sync_blocks(args.arrivals + chain, blocks);
    }
  }
  for_states([&](int state, int sequence, Scalar* value, Index half, Index at) {
    const int steps = from_the_end ? batch.steps : batch.length(sequence);
    args.states.write(state, at,
                      args.states.is_cut(batch, own.member, sequence) ? 0 : value[steps % 2 * half]);
  });
}
