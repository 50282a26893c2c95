// How B sequences make N rows: step after step, and within a step the longest first. Padding has no row.
#pragma once

#include "words.cuh"

enum Flag { UNMASKED = 1, RESTARTS = 2 };

struct Batch {
  Index sequences, steps;
  Index capacity;      // the rows that the back end's own arrays have room for, N or a few more
  const int* lengths;  // (B,), or null if all are `steps`
  const int* offsets;  // (steps + 1,) each step's first row; null likewise
  const int* callers;  // (B,) each sequence's place in the caller's arrays, or null if none has moved

  INLINE int length(int sequence) const { return lengths ? lengths[sequence] : int(steps); }
  INLINE int first_row(int time) const { return offsets ? offsets[time] : time * int(sequences); }
  INLINE int caller(int sequence) const { return callers ? callers[sequence] : sequence; }
};
