// The kernel that runs before a time loop: it lays out R and the flags as the threads will read them,
// and empties the rings.
#pragma once

#include "operand.cuh"
#include "row_totals.cuh"

constexpr int PREPARE_THREADS = 256;

// A place on an axis that runs by owning block, gate and unit, as an index into (gates, H). -1 in the
// padding.
INLINE int index_in_matrix(int place, int first_member, int members, int gates) {
  const int member = place / (gates * UNITS), unit = (first_member + member) * UNITS + place % UNITS;
  return member < members && unit < HIDDEN ? place / UNITS % gates * HIDDEN + unit : -1;
}

INLINE Words<4> fragment_of(const Real* matrix /* (G·H, H) */, int member, int chunk, int index, int thread) {
  const int lane = thread % 32, warp_m = thread / 32 % WARPS_M, warp_k = thread / 32 / WARPS_M;
  const int word = (warp_k * CHUNKS + chunk) * CHUNK_WORDS + lane % 4 * 4 + index % 2 * 2;
  // Neighbours on either axis have the same block and gate, so one lookup serves them all.
  const int sum =
      index_in_matrix(first_sum(warp_m, index / 2, lane), member / SPLIT * SPLIT, SPLIT, SUM_BLOCKS);
  const int factor = index_in_matrix(word * PER_WORD, member % SPLIT * SENDERS, SENDERS, OPERAND_BLOCKS);
  Words<4> fragment = {};
  if (sum < 0 || factor < 0) return fragment;
  EACH(i, 4) {
    EACH(part, PER_WORD) {
      const int down = i % 2, across = i / 2 * PER_WORD + part;
      if (HIDDEN % 8 && (sum % HIDDEN + down >= HIDDEN || factor % HIDDEN + across >= HIDDEN)) continue;
      const Index at = BACKWARD ? Index(factor + across) * HIDDEN + sum + down
                                : Index(sum + down) * HIDDEN + factor + across;
      fragment[i] |= Word(matrix[at].bits) << 16 * part;
    }
    fragment[i] = as_factor(fragment[i]);
  }
  return fragment;
}

KERNEL(prepare, PREPARE_THREADS, Arguments) {
  const Index start = Index(block_index()) * PREPARE_THREADS + thread_index(),
              stride = Index(block_count()) * PREPARE_THREADS;
  constexpr int PER_MEMBER = CHUNKS * CHUNK_FRAGMENTS * THREADS;
  for (Index i = start; i < args.strands * MEMBERS * PER_MEMBER; i += stride) {
    const int block = i / PER_MEMBER, within = i % PER_MEMBER, fragment = within / THREADS;
    const Real* const matrix = args.weights + args.parameters.of(vectors::WEIGHT_HH, block / MEMBERS);
    args.fragments[i] = fragment_of(matrix, block % MEMBERS, fragment / CHUNK_FRAGMENTS,
                                    fragment % CHUNK_FRAGMENTS, within % THREADS);
  }
  const Index rows = args.used_rows();
  if constexpr (MASK || RESTART)
    for (Index i = start; i < args.directions() * rows; i += stride) {
      const bool unmasked = MASK && args.mask[i % rows], restarts = RESTART && args.restart[i];
      args.flags[i / rows * args.rows + i % rows] = (unmasked ? UNMASKED : 0) | (restarts ? RESTARTS : 0);
      if (MASK && args.mask_copy && i < rows) args.mask_copy[i] = unmasked;
      if (RESTART && args.restart_copy) args.restart_copy[i] = restarts;
    }
  if constexpr (MODE == Mode::train && !STACKED) {
    // The weights' gradients are sums over the spare rows too.
    const auto clear_spare_rows = [&](Real* array /* (args.rows, pitch) */, int pitch) {
      for (Index i = rows * pitch + start * 4 * PER_WORD; i < args.rows * pitch; i += stride * 4 * PER_WORD)
        store(array + i, Words<4>{});
    };
    clear_spare_rows(args.strand[0].y, args.directions() * PITCH);
    for (int direction = 0; direction < args.directions(); direction++)
      clear_spare_rows(args.strand[direction].tape, slots::COUNT * PITCH);
  }
  if constexpr (ROUTE != Route::l2) return;

  for (Index i = 4 * start; i < args.strands * tile_count(args) * RING_SLOTS * SLOT_WORDS; i += 4 * stride) {
    const int word = i / (8 * CHUNK_WORDS) % BLOCK_CHUNKS * CHUNK_WORDS + i % CHUNK_WORDS;
    const Word fill = word < BLOCK_WORDS ? ring::EMPTY : 0;  // nobody ever sends the padding
    store(args.operand_rings + i, Words<4>{fill, fill, fill, fill});
  }
  if constexpr (LAYER_NORM)
    for (Index i = start; i < args.strands * args.groups * RING_SLOTS * TOTALS_SLOT_WORDS; i += stride)
      args.total_rings[i] = ring::EMPTY;
}
