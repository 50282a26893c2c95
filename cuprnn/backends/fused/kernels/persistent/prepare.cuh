// The kernel that runs before the loop: it lays out the matrix as the threads hold it, and empties the rings.
#pragma once

#include "persistent/operand.cuh"
#include "persistent/row_totals.cuh"

constexpr int PREPARE_THREADS = 256;

struct UnitOfBlock {
  int block, unit;
};

// For a place on an axis that runs by owning rank, block and unit. In the padding, the unit is beyond HIDDEN.
INLINE UnitOfBlock locate(int place, int first_rank, int ranks, int blocks) {
  const int rank = place / (blocks * UNITS);
  return {place / UNITS % blocks, rank < ranks ? (first_rank + rank) * UNITS + place % UNITS : HIDDEN};
}

INLINE Words<4> fragment_of(const Arguments& args, int chain, int rank, int chunk, int index, int thread) {
  const int lane = thread % 32, warp_m = thread / 32 % WARPS_M, warp_k = thread / 32 / WARPS_M;
  const bool of_x = FEEDS_INSIDE && chunk >= CHUNKS;
  const int deep = of_x ? warp_k * X_CHUNKS + chunk - CHUNKS : warp_k * CHUNKS + chunk;
  const int word = deep * CHUNK_WORDS + lane % 4 * 4 + index % 2 * 2;
  // Neighbours on either axis have the same rank and block, so one lookup serves them all.
  const auto n =
      locate(first_accumulator(warp_m, index / 2, lane), rank / SPLIT_K * SPLIT_K, SPLIT_K, BLOCKS);
  const auto k = of_x ? UnitOfBlock{0, word * PER_WORD}
                      : locate(word * PER_WORD, rank % SPLIT_K * SENDERS, SENDERS, OPERAND_BLOCKS);
  const MatrixBlock part = of_x ? feed_block(n.block) : matrix_block(n.block * OPERAND_BLOCKS + k.block);
  Words<4> fragment = {};
  if (k.unit >= part.depth || n.unit >= part.width) return fragment;
  const char* const start = of_x ? args.chain_at(chain).w : args.parameters_of(chain).start(part.source);
  const Real* const first = reinterpret_cast<const Real*>(start) + part.offset +
                            Index(k.unit) * part.k_stride + Index(n.unit) * part.n_stride;
  EACH(i, 4) {
    float values[PER_WORD];
    EACH(p, PER_WORD) {
      const int down = i % 2, across = i / 2 * PER_WORD + p;
      const bool exists = n.unit + down < part.width && k.unit + across < part.depth;
      values[p] = exists ? widen(first[across * part.k_stride + down * part.n_stride]) : 0;
    }
    fragment[i] = as_factor(pack_word(values));
  }
  return fragment;
}

KERNEL(prepare, PREPARE_THREADS, Arguments) {
  const Index start = Index(block_index()) * PREPARE_THREADS + thread_index(),
              stride = Index(block_count()) * PREPARE_THREADS;
  if constexpr (LOOP_GEMMS > 0) {
    constexpr int PER_BLOCK = MATRIX_CHUNKS * CHUNK_FRAGMENTS * MMA_THREADS;
    for (Index i = start; i < args.chains * GROUP_BLOCKS * PER_BLOCK; i += stride) {
      const int block = i / PER_BLOCK, within = i % PER_BLOCK, fragment = within / MMA_THREADS;
      args.fragments[i] =
          fragment_of(args, block / GROUP_BLOCKS, block % GROUP_BLOCKS, fragment / CHUNK_FRAGMENTS,
                      fragment % CHUNK_FRAGMENTS, within % MMA_THREADS);
    }
  }
  if constexpr (ROUTE == Route::l2 && LOOP_GEMMS > 0)
    for (Index i = 4 * start; i < args.chains * tile_count(args) * RING_SLOTS * SLOT_WORDS; i += 4 * stride) {
      const int word = i / (8 * CHUNK_WORDS) % BLOCK_CHUNKS * CHUNK_WORDS + i % CHUNK_WORDS;
      const Word fill = word < BLOCK_WORDS ? ring::EMPTY : 0;  // nobody ever sends the padding
      store(args.operand_rings + i, Words<4>{fill, fill, fill, fill});
    }
  if constexpr (ROUTE == Route::l2 && REDUCTIONS > 0)
    for (Index i = start; i < args.chains * args.groups * RING_SLOTS * TOTALS_SLOT_WORDS; i += stride)
      args.total_rings[i] = ring::EMPTY;
}
