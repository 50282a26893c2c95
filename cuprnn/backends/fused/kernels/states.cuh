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
  const bool* whole;         // (E, B) or null; where it is false the gradient was truncated, and ends as zero
  const float* exact_first;  // in a half type, null or the first state before it was rounded
  float* exact_last;

  // `level` is layer·D + direction.
  INLINE Index row(const Batch& batch, int member, int level, int sequence) const {
    return (member * depth + level) * batch.sequences + batch.caller(sequence);
  }

  INLINE Scalar read(int state, Index at) const {
    if (!first[state]) return 0;
    const Scalar value = read_either(first[state], at, state && !all_narrow);
    return state ? value : refined(value, at);
  }

  INLINE void write(int state, Index at, Scalar value) const {
    if (!last[state]) return;
    write_either(last[state], at, state && !all_narrow, value);
    if (!state) write_exact(at, value);
  }

  // The exact value counts unless someone has written to h since.
  INLINE Scalar refined(Scalar h, Index at) const {
    if (!HALF || !exact_first) return h;
    const Scalar exact = exact_first[at];
    Real rounded;
    assign(rounded, exact);
    return widen(rounded) == h ? exact : h;
  }

  INLINE void write_exact(Index at, Scalar h) const {
    if (HALF && exact_last) exact_last[at] = h;
  }

  INLINE bool is_cut(const Batch& batch, int member, int sequence) const {
    return whole && !whole[member * batch.sequences + sequence];
  }
};
