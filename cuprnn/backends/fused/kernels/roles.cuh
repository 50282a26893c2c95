// How the warps that multiply and those that run the cell wait for each other.
//
// They may be the same warps. If they are APART, the cell's loads and stores overlap the next product,
// and with interleaved tiles so does the cell itself.
#pragma once

#include "tiling.cuh"

namespace roles {

enum Barrier { GO = 1, SUMS, PRODUCT };
constexpr int BOTH = THREADS + CELL_THREADS;

// The last sums have been read and, unless tiles are interleaved, the block's operand has been sent.
INLINE void signal_go() {
  if constexpr (APART) arrive_at<GO, BOTH>();
}

INLINE void await_go() {
  if constexpr (APART) sync_at<GO, BOTH>();
  else sync_block();
}

// The product's partial sums are in shared memory.
INLINE void signal_sums() {
  if constexpr (APART) arrive_at<SUMS, BOTH>();
  else sync_block();
}

INLINE void await_sums() {
  if constexpr (APART) sync_at<SUMS, BOTH>();
}

INLINE void sync_product() {
  if constexpr (APART) sync_at<PRODUCT, THREADS>();
  else sync_block();
}

// Peers may write to a block's shared memory only between its two calls of this.
INLINE void sync_peers() {
  if constexpr (CLUSTER > 1) sync_cluster();
  else if constexpr (APART) sync_at<0, BLOCK_THREADS>();
  else sync_block();
}

}  // namespace roles
