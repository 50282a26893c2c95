// The random masks of the time loop.
#pragma once

#include "hash.cuh"
#include "schedule.cuh"

namespace noise {

// One bit for each of a thread's units.
struct Hits {
  Word bits;
  INLINE Units choose(const Units& hit, const Units& missed) const {
    return for_units([&](int u) { return bits >> u & 1 ? hit[u] : missed[u]; });
  }
};

INLINE Word stream_of(const Seat& seat, Purpose purpose) {
  return stream_of(*seat.args.noise_key, seat.args.layer + STACKED * seat.strand, seat.direction, purpose);
}

INLINE Hits draw(const Seat& seat, Word stream, int time, Word sequence, Word threshold) {
  const Word row = of_row(stream, time, sequence);
  Word bits = 0;
  EACH(u, WIDTH) bits |= Word(is_hit(row, seat.unit + u, threshold)) << u;
  return {bits};
}

}  // namespace noise
