// How the warps that multiply and those that run the cell wait for each other.
//
// They may be the same warps. If they are SPECIALISED, the cell's loads and stores overlap the next GEMM,
// and with interleaved tiles so does the cell itself.
#pragma once

#include "persistent/schedule.cuh"

class Roles {
 public:
  // Numbered barriers would do as well, but racecheck does not follow one that is met from two places.
  struct Shared {
    Mbarrier go, accumulators;
  };

  INLINE Roles(const Coords& coords, Shared& shared) : shared(shared) {
    if (!SPECIALISED || !coords.has_cell || coords.thread) return;
    shared.go.init(CELL_THREADS + (SPLIT_K > 1) * MMA_THREADS);
    shared.accumulators.init(MMA_THREADS);
  }

  // The last accumulators have been read and, unless tiles are interleaved, the block's operand has been
  // sent.
  INLINE void signal_go() {
    if constexpr (SPECIALISED) shared.go.arrive();
  }

  INLINE void await_go() { await(shared.go); }

  // The GEMM's accumulators are in shared memory, or on their way to other blocks. In that case the block's
  // own cell may not hear from this warp, so the next go has to.
  INLINE void signal_accumulators() {
    if constexpr (SPLIT_K > 1) signal_go();
    else if constexpr (SPECIALISED) shared.accumulators.arrive();
    else sync_block();
  }

  INLINE void await_accumulators() {
    if constexpr (SPECIALISED && SPLIT_K == 1) await(shared.accumulators);
    // The mbarriers imply this, by way of remote stores, which racecheck does not follow.
    else if constexpr (SPECIALISED && ROUTE == Route::block) await(shared.go);
  }

  static INLINE void sync_mma_warps() {
    if constexpr (SPECIALISED) sync_at<1, MMA_THREADS>();
    else sync_block();
  }

  // Peers may write to a block's shared memory only between its two calls of this.
  static INLINE void sync_peers() {
    if constexpr (CLUSTER > 1) sync_cluster();
    else if constexpr (SPECIALISED) sync_at<0, BLOCK_THREADS>();
    else sync_block();
  }

 private:
  INLINE void await(Mbarrier& barrier) {
    if constexpr (SPECIALISED) barrier.wait(parity), parity ^= 1;
    else sync_block();
  }

  Shared& shared;
  int parity = 0;  // each role waits at one barrier only
};
