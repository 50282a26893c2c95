// The hash behind the random numbers. noise.py has the same, so that backward and every back end draw alike.
#pragma once

#include "words.cuh"

enum Purpose { DROPOUT, RECURRENT_DROPOUT };  // zoneout's and the cell's own follow

INLINE Word mix(Word word) {
  word = (word ^ word >> 16) * 0x85EBCA6Bu;
  word = (word ^ word >> 13) * 0xC2B2AE35u;
  return word ^ word >> 16;
}

struct Noise {
  const Word* seed;  // (2,) the low word first, or null
  Index given_seed;  // if that is null
  Index first_step;
  Index dropout_threshold, recurrent_threshold, zoneout_threshold;
  double dropout_scale, recurrent_scale, zoneout;

  INLINE Word key(int member, int layer) const {
    const Word of_seed = mix(mix((seed ? seed[0] : Word(given_seed)) ^ 0x9E3779B9u) ^
                             (seed ? seed[1] : Word(given_seed >> 32)));
    return mix(of_seed ^ mix(member) ^ layer);
  }

  // What the draws of one row share. Recurrent dropout has one mask for all steps.
  INLINE Word of_row(Word key, int direction, int purpose, int time, Word sequence) const {
    const Word step = purpose == RECURRENT_DROPOUT ? 0 : Word(first_step) + time;
    return mix(mix(step ^ mix(key ^ (2 * purpose + direction))) + sequence);
  }

  static INLINE Word draw(Word row, int column) { return mix(row + column * 0x9E3779B9u); }

  INLINE bool hits(Word row, int purpose, int column) const {
    const bool is_zoneout = purpose > RECURRENT_DROPOUT;
    return draw(row, column) < Word(is_zoneout ? zoneout_threshold
                                    : purpose  ? recurrent_threshold
                                               : dropout_threshold);
  }

  static INLINE float uniform(Word row, int column) {
    return (float(draw(row, column) >> 9) + 0.5f) * 0x1p-23f;
  }
};
