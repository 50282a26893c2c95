// Where a pass over one layer starts and ends. Backward, these are the states' gradients.
#pragma once

#include "batch.cuh"
#include "real.cuh"

// STATES comes from the generated header.
struct States {
  const void* first[STATES];  // each (E, L·D, B, width), or null for zeros
  void* last[STATES];         // likewise, or null if it is not wanted
  Index depth;                // L·D
  Index all_narrow;           // otherwise only the first is `Real`
  const bool* whole;  // (E, B) or null; where it is false the gradient was truncated, and ends as zero

  // `level` is layer·D + direction.
  INLINE Index row(const Batch& batch, int member, int level, int sequence) const {
    return (member * depth + level) * batch.sequences + batch.caller(sequence);
  }

  INLINE Scalar read(int state, Index at) const {
    return first[state] ? read_either(first[state], at, state && !all_narrow) : 0;
  }

  INLINE void write(int state, Index at, Scalar value) const {
    if (last[state]) write_either(last[state], at, state && !all_narrow, value);
  }

  INLINE bool is_cut(const Batch& batch, int member, int sequence) const {
    return whole && !whole[member * batch.sequences + sequence];
  }
};
