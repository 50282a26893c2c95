// The random masks: the same hash as in noise.py, so that backward and every back end draw alike.
#pragma once

#include "schedule.cuh"

namespace noise {

enum Purpose { DROPOUT, RECURRENT_DROPOUT, ZONEOUT_H, ZONEOUT_C };

INLINE Word mix(Word word) {
  word = (word ^ word >> 16) * 0x85EBCA6Bu;
  word = (word ^ word >> 13) * 0xC2B2AE35u;
  return word ^ word >> 16;
}

// One bit for each of a thread's units.
struct Hits {
  Word bits;
  INLINE Units choose(const Units& hit, const Units& missed) const {
    return for_units([&](int u) { return bits >> u & 1 ? hit[u] : missed[u]; });
  }
};

// One layer's and direction's masks of one purpose.
INLINE Word stream_of(const Seat& seat, Purpose purpose) {
  return mix(*seat.args.noise_key ^ (2 * purpose + seat.direction));
}

INLINE Hits draw(const Seat& seat, Word stream, int time, Word sequence, Word threshold) {
  const Word row = mix(mix(time ^ stream) + sequence);
  Word bits = 0;
  EACH(u, WIDTH) bits |= Word(mix(row + (seat.unit + u) * 0x9E3779B9u) < threshold) << u;
  return {bits};
}

}  // namespace noise
