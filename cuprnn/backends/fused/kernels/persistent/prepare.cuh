// The kernel that runs before the loop: it lays out the matrices as the threads hold them, and empties the
// rings.
#pragma once

#include "persistent/piped_operand.cuh"
#include "persistent/row_totals.cuh"

constexpr int PREPARE_THREADS = 256;

struct UnitOfBlock {
  int block, unit;
};

// For a place on an axis that runs by owning rank, block and unit. In the padding, the unit is beyond HIDDEN.
template <class L, bool OF_OPERAND> INLINE UnitOfBlock locate(int place, int first_rank, int ranks) {
  constexpr int COUNT = OF_OPERAND ? OPERAND_BLOCKS : BLOCKS, PER_RANK = L::units_before(OF_OPERAND, COUNT);
  const int rank = place / PER_RANK;
  int block = 0, own_unit = place % PER_RANK;
  EACH(passed, COUNT - 1)
    if (block == passed && own_unit >= L::units_at(OF_OPERAND, passed))
      own_unit -= L::units_at(OF_OPERAND, passed), block++;
  return {block, rank < ranks ? unit_of(first_rank + rank, own_unit) : HIDDEN};
}

// For two neighbouring accumulators, and the two words of the operand from `in_chunk` on.
template <class L>
INLINE Words<4> square_of(const Arguments& args, int chain, int rank, int chunk, int in_chunk, int tile,
                          int thread) {
  const int warp_k = L::warp_k(thread);
  const bool of_x = FEEDS_INSIDE && chunk >= L::CHUNKS;
  const int deep = WGMMA  ? chunk * L::WARPS_K + warp_k
                   : of_x ? warp_k * L::X_CHUNKS + chunk - L::CHUNKS
                          : warp_k * L::CHUNKS + chunk;
  const int word = deep * CHUNK_WORDS + in_chunk;
  // Neighbours on either axis have the same rank and block, so one lookup serves them all.
  const auto n =
      locate<L, false>(L::first_accumulator(thread, tile), rank / L::SPLIT_K * L::SPLIT_K, L::SPLIT_K);
  const auto k = of_x ? UnitOfBlock{0, word * PER_WORD}
                      : locate<L, true>(word * PER_WORD, rank % L::SPLIT_K * L::SENDERS, L::SENDERS);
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
    fragment[i] = as_loop_factor(pack_word(values));
  }
  return fragment;
}

// A lane reads four neighbouring words of the operand, but wgmma takes them in their order.
template <class L>
INLINE Words<4> fragment_of(const Arguments& args, int chain, int rank, int chunk, int index, int thread) {
  const auto square = [&](int word) {
    return square_of<L>(args, chain, rank, chunk, word, index / 2, thread);
  };
  if constexpr (!WGMMA) return square(thread % 4 * 4 + index % 2 * 2);
  const Words<4> left = square(index % 2 * 8 + thread % 4), right = square(index % 2 * 8 + thread % 4 + 4);
  return {left[0], left[1], right[0], right[1]};
}

// That GEMM and the later ones. The thread takes every `stride`th item from `start` on.
template <int GEMM> INLINE void prepare_gemms(const Arguments& args, Index start, Index stride) {
  using L = Layout<GEMM>;
  constexpr int PER_BLOCK = L::END_FRAGMENT - L::FIRST_FRAGMENT;
  for (Index i = start; i < args.chains * GROUP_BLOCKS * PER_BLOCK; i += stride) {
    const int block = i / PER_BLOCK, within = i % PER_BLOCK, fragment = within / L::THREADS;
    args.fragments[Index(block) * LastLayout::END_FRAGMENT + L::FIRST_FRAGMENT + within] =
        fragment_of<L>(args, block / GROUP_BLOCKS, block % GROUP_BLOCKS, fragment / L::CHUNK_FRAGMENTS,
                       fragment % L::CHUNK_FRAGMENTS, L::FIRST_THREAD + within % L::THREADS);
  }
  if constexpr (HAS_COURIERS) {
    const Index slices = args.chains * tile_count(args) * SPLIT_K;
    for (Index i = start; i < slices; i += stride) args.counters[i * COUNTER_WORDS] = 0;
    if constexpr (L::BLOCK_WORDS < L::BLOCK_CHUNKS * CHUNK_WORDS)  // nobody ever sends the padding
      for (Index i = 4 * start; i < 2 * slices * L::SLICE_WORDS; i += 4 * stride)
        store(args.operand_rings + i, Words<4>{});
  } else if constexpr (ROUTE == Route::l2)
    for (Index i = 4 * start; i < args.chains * tile_count(args) * RING_SLOTS * L::SLOT_WORDS;
         i += 4 * stride) {
      const int word = i / (8 * CHUNK_WORDS) % L::BLOCK_CHUNKS * CHUNK_WORDS + i % CHUNK_WORDS;
      const Word fill = word < L::BLOCK_WORDS ? ring::EMPTY : 0;  // nobody ever sends the padding
      const Index others = i / L::SLOT_WORDS * (LastLayout::END_WORD - L::SLOT_WORDS) + L::FIRST_WORD;
      store(args.operand_rings + others + i, Words<4>{fill, fill, fill, fill});
    }
  if constexpr (GEMM + 1 < LOOP_GEMMS) prepare_gemms<GEMM + 1>(args, start, stride);
}

KERNEL(prepare, PREPARE_THREADS, Arguments) {
  const Index start = Index(block_index()) * PREPARE_THREADS + thread_index(),
              stride = Index(block_count()) * PREPARE_THREADS;
  if constexpr (LOOP_GEMMS > 0) prepare_gemms<0>(args, start, stride);
  if constexpr (ROUTE == Route::l2 && REDUCTIONS > 0)
    for (Index i = start; i < args.chains * args.groups * RING_SLOTS * TOTALS_SLOT_WORDS; i += stride)
      args.total_rings[i] = ring::EMPTY;
  if (args.pause && !start) pause_for(args.pause);
}
