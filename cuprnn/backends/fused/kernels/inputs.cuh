// What a visit reads from global memory, copied into shared memory some visits ahead.
// Each thread copies what it will use itself, so no barrier is needed.
#pragma once

#include "schedule.cuh"

constexpr int FIRST_READ = BACKWARD && LAYER_NORM ? slots::OLD_H : slots::INPUT;

// Backward needs the old h only where the cell carries it past the product, or to drop units from it.
constexpr bool is_read(int slot) {
  if (slot < FIRST_READ) return false;
  return BACKWARD ? slot != slots::OLD_H || HAS_EXTRA || RECURRENT_DROPOUT || BORROWS_Y : slot < GATES;
}

template <class Value, int COUNT> using PerThread = Value[at_least(1, COUNT)][COUNT ? CELL_THREADS : 1];

struct alignas(16) Stage {
  PerThread<Units, INTERLEAVED * (1 + HAS_C)> parked;
  PerThread<Packed, BACKWARD ? slots::COUNT - FIRST_READ : GATES> tape;
  PerThread<Packed, BACKWARD> dy;
  PerThread<Moments, 2 * (BACKWARD && LAYER_NORM)> moments;  // of Rh and c
  PerThread<Word, MASK> mask_flags;
  PerThread<Word, RESTART> restart_flags;
  int row[CELL_THREADS];
};

// Starts a copy, or fills with zeros if the source does not exist.
template <class Value> INLINE void start_copy(Value& target, const void* source, bool exists) {
  constexpr int BYTES = at_most(16, sizeof(Value));
  EACH(part, int(sizeof(Value)) / BYTES)
    copy_async<BYTES>((char*)&target + part * BYTES, (const char*)source + part * BYTES, exists);
}
