// The hash behind the random masks. noise.py has the same, so that backward and every back end draw alike.
#pragma once

#include "words.cuh"

namespace noise {

enum Purpose { DROPOUT, RECURRENT_DROPOUT, ZONEOUT_H, ZONEOUT_C };

INLINE Word mix(Word word) {
  word = (word ^ word >> 16) * 0x85EBCA6Bu;
  word = (word ^ word >> 13) * 0xC2B2AE35u;
  return word ^ word >> 16;
}

// One layer's and direction's masks of one purpose.
INLINE Word stream_of(Word key, int layer, int direction, Purpose purpose) {
  return mix(mix(key ^ layer) ^ (2 * purpose + direction));
}

INLINE Word of_row(Word stream, int time, Word sequence) { return mix(mix(time ^ stream) + sequence); }
INLINE bool is_hit(Word row, int unit, Word threshold) { return mix(row + unit * 0x9E3779B9u) < threshold; }

}  // namespace noise
