// How the warps that multiply and those that run the cell wait for each other.
//
// They may be the same warps. If they are APART, the cell's loads and stores overlap the next product,
// and with interleaved tiles so does the cell itself.
#pragma once

#include "schedule.cuh"

class Roles {
 public:
  // Numbered barriers would do as well, but racecheck does not follow one that is met from two places.
  struct Shared {
    ThreadBarrier go, sums;
  };

  INLINE Roles(const Seat& seat, Shared& shared) : shared(shared) {
    if (!APART || !seat.has_cell || seat.thread) return;
    shared.go.init(CELL_THREADS + (SPLIT > 1) * THREADS);
    shared.sums.init(THREADS);
  }

  // The last sums have been read and, unless tiles are interleaved, the block's operand has been sent.
  INLINE void signal_go() {
    if constexpr (APART) shared.go.arrive();
  }

  INLINE void await_go() { await(shared.go); }

  // The product's sums are in shared memory, or on their way to other blocks. In that case the block's own
  // cell may not hear from this warp, so the next go has to.
  INLINE void signal_sums() {
    if constexpr (SPLIT > 1) signal_go();
    else if constexpr (APART) shared.sums.arrive();
    else sync_block();
  }

  INLINE void await_sums() {
    if constexpr (APART && SPLIT == 1) await(shared.sums);
    // The doorbell implies this, by way of remote stores, which racecheck does not follow.
    else if constexpr (APART && ROUTE == Route::block) await(shared.go);
  }

  static INLINE void sync_product() {
    if constexpr (APART) sync_at<1, THREADS>();
    else sync_block();
  }

  // Peers may write to a block's shared memory only between its two calls of this.
  static INLINE void sync_peers() {
    if constexpr (CLUSTER > 1) sync_cluster();
    else if constexpr (APART) sync_at<0, BLOCK_THREADS>();
    else sync_block();
  }

 private:
  INLINE void await(ThreadBarrier& barrier) {
    if constexpr (APART) barrier.wait(parity), parity ^= 1;
    else sync_block();
  }

  Shared& shared;
  int parity = 0;  // each role waits at one barrier only
};
