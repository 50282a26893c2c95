// The kernel that runs after one layer's backward time loop, if the weights' gradient is wanted.
#pragma once

#include "arguments.cuh"

constexpr int FINISH_THREADS = 256;

// Adds up 8 units of one vector's gradient in one direction, in a fixed order.
INLINE void gather_gradient(const Arguments& args, int block) {
  constexpr int LANES = FINISH_THREADS / 8;
  auto& shares = shared_memory<float[LANES][8]>();
  const int column = thread_index() % 8, lane = thread_index() / 8, unit = block % (PITCH / 8) * 8 + column;
  const int number = block / (PITCH / 8) % vectors::COUNT, direction = block / (PITCH / 8) / vectors::COUNT;
  const bool from_norms = vectors::is_left_to_norms(number);
  const Index begin = from_norms ? 0 : args.norm_blocks,
              end = from_norms ? args.norm_blocks : args.partial_rows;
  float sum = 0;
#pragma unroll 4
  for (Index row = begin + lane; row < end; row += LANES)
    sum += args.partials_at(direction, row)[number * PITCH + unit];
  shares[lane][column] = sum;
  sync_block();
  if (lane || unit >= HIDDEN) return;
  EACH(other, LANES - 1) sum += shares[other + 1][column];
  sum *= args.gradient_scale;

  vectors::for_sources(number, [&](vectors::Parameter parameter, int part) {
    if (args.parameters.of(parameter, direction) < 0) return;
    const Index at = args.parameters.of(parameter, direction) + part * HIDDEN + unit;
    if (args.gradients_are_float) {
      float& target = static_cast<float*>(args.gradients)[at];
      target = args.accumulate ? target + sum : sum;
    } else {
      Real& target = static_cast<Real*>(args.gradients)[at];
      target = narrow(args.accumulate ? widen(target) + sum : sum);
    }
  });
}

// The row of a sequence at a time, or -1.
INLINE Index row_at(const Arguments& args, Index time, Index sequence) {
  if (time < 0 || time >= args.used_steps()) return -1;
  if (!args.offsets) return time * args.sequences + sequence;
  return args.offsets[time] + sequence < args.offsets[time + 1] ? args.offsets[time] + sequence : -1;
}

// Puts each step's old h in the tape, where the old c has served its purpose. A warp takes a row.
INLINE void copy_old_h(const Arguments& args, int block, int blocks) {
  constexpr int WARPS = FINISH_THREADS / 32, PIECE = 4 * PER_WORD;
  const int lane = thread_index() % 32;
  const Index positions = args.used_steps() * args.sequences;
  for (Index i = block * WARPS + thread_index() / 32; i < positions; i += blocks * WARPS) {
    const Index time = i / args.sequences, sequence = i - time * args.sequences,
                row = row_at(args, time, sequence);
    for (int direction = 0; direction < args.directions() && row >= 0; direction++) {
      const Index before = row_at(args, direction || args.reversed ? time + 1 : time - 1, sequence);
      Real* const target = args.strand[direction].tape + (row * slots::COUNT + slots::OLD_H) * PITCH;
      if (before >= 0) {
        const Real* const source = args.forward_y + (before * args.directions() + direction) * PITCH;
#pragma unroll 4
        for (int unit = lane * PIECE; unit < PITCH; unit += 32 * PIECE)
          store(target + unit, load<Words<4>>(source + unit));
      } else {
        const Index first = args.state_at(direction, sequence);
        for (int unit = lane; unit < HIDDEN; unit += 32)
          target[unit] = args.forward_h0 ? args.forward_h0[first + unit] : Real{};
      }
    }
  }
}

KERNEL(finish, FINISH_THREADS, Arguments) {
  const int gathering = args.directions() * vectors::COUNT * (PITCH / 8);
  if (block_index() < gathering) gather_gradient(args, block_index());
  else if constexpr (BORROWS_Y) copy_old_h(args, block_index() - gathering, block_count() - gathering);
}
