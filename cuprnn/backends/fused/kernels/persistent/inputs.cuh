// What an iteration reads from global memory, copied into shared memory some iterations ahead.
// Each thread copies what it will use itself, so the pipeline needs no barrier.
#pragma once

#include "persistent/schedule.cuh"

constexpr int FETCHED_STEPS = FETCHES_BEFORE + FETCHES_AFTER;

// A step's place in the arrays that have one entry for each fetched step.
constexpr int fetched_at(bool is_after) { return is_after && FETCHES_BEFORE; }

// Threads that run the cell only for the GEMMs in its middle share one entry, which is never written.
constexpr bool SHARES_ENTRY = LOOP_GEMMS > 1 && !INTERLEAVED && OWNERS < CELL_THREADS;
constexpr int ENTRIES = SHARES_ENTRY ? OWNERS + 1 : CELL_THREADS;

template <class Value, int COUNT> using PerThread = Value[at_least(1, COUNT)][COUNT ? ENTRIES : 1];

// The columns that a span may fill. Only y has padding.
constexpr int room_of(const Span& span) {
  return span.shown ? span.width : at_most(Y_PITCH - span.start, ceil_div(span.width, 8) * 8);
}

// A span moves in parts of so many bytes, which every row aligns.
constexpr int part_bytes(const Span& span) {
  const int edges = (span.shown ? further_width(span.shown - 1) : Y_PITCH) | span.start | room_of(span);
  return at_most(sizeof(Packed), (edges & -edges) * sizeof(Real));
}

// A copy takes at least a word, so a half type's dy may come shifted.
constexpr bool is_shifted(const Span& span) { return part_bytes(span) < sizeof(Word); }
constexpr bool shifts_dy(int count) {
  return count && (is_shifted(dy_span(count - 1)) || shifts_dy(count - 1));
}

constexpr int READS_TAPE = FEEDS_INSIDE ? 0 : STAGED;

struct alignas(16) Stage {
  PerThread<Units, INTERLEAVED * CARRIED> parked;
  PerThread<Packed, READS_TAPE> tape;
  PerThread<Packed, DY_BLOCKS> dy;
  PerThread<Word, shifts_dy(DY_BLOCKS) * DY_BLOCKS> dy_ends;
  PerThread<float, BACKWARD * SCALARS> scalars;
  PerThread<Word, FLAGS * FETCHED_STEPS> flags;
  PerThread<int, FETCHED_STEPS> rows;
};

// Starts a copy, or fills with zeros if the source does not exist.
template <class Value> INLINE void start_copy(Value& target, const void* source, bool exists) {
  constexpr int BYTES = at_most(16, sizeof(Value));
  EACH(part, int(sizeof(Value)) / BYTES)
    copy_async<BYTES>((char*)&target + part * BYTES, (const char*)source + part * BYTES, exists);
}

// The same for the first bytes of a half type's. To memcheck a copy reads all, so not `at_end` of an array.
template <int BYTES>
INLINE void start_partial_copy(void* target, const void* source, int present, bool at_end) {
  if (!at_end) return copy_some_async<BYTES>(target, source, present);
#pragma unroll 1
  for (int at = 0; at < BYTES; at += 2)
    store((char*)target + at, at < present ? load<Half>((const char*)source + at) : Half{});
}
