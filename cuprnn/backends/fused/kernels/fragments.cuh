// An MMA's factors, read from a matrix in shared memory.
#pragma once

#include "real.cuh"

constexpr int MMA_DEPTH = 8 * PER_WORD;

// 16 rows of an MMA's first factor. Words 0 and 2 are also its second factor, and 1 and 3 the next one's.
// `at(line, byte)` finds a matrix whose lines run ALONG the depth, or across it. Beyond DEPTH it is zero.
template <bool ALONG, int DEPTH = MMA_DEPTH, class At> INLINE Words<4> fragment_at(At at) {
  const int lane = thread_index() % 32, line = lane % 8, low = lane / 8 % 2, deep = lane / 16;
  Words<4> words = {};
  if constexpr (ALONG) {
    words = load_matrices<4, false>(at(8 * low + line, 16 * deep));
  } else if constexpr (!HALF) {
    EACH(i, 4) words[i] = load<Word>(at(lane % 4 + i / 2 * 4, 4 * (lane / 4 + i % 2 * 8)));
  } else if constexpr (DEPTH < MMA_DEPTH) {
    const Words<2> shallow = load_matrices<2, true>(at(line, 16 * low));
    words = {shallow[0], shallow[1]};
  } else {
    words = load_matrices<4, true>(at(8 * deep + line, 16 * low));
  }
  EACH(i, 4) words[i] = as_factor(words[i]);
  return words;
}

// The same from `element(row, k)`, for lines that are not aligned.
template <int DEPTH, class Element> INLINE Words<4> fragment_of_elements(Element element) {
  const int lane = thread_index() % 32;
  Words<4> words = {};
  EACH(i, 4 * DEPTH / MMA_DEPTH) {
    Real values[PER_WORD];
    EACH(p, PER_WORD) values[p] = element(lane / 4 + i % 2 * 8, (lane % 4 + i / 2 * 4) * PER_WORD + p);
    words[i] = as_factor(word_of(values));
  }
  return words;
}

// sums (16, 16) += a · bᵀ.
INLINE void mma_pair(float (&left)[4], float (&right)[4], const Words<4>& a, const Words<4>& b) {
  mma(left, a, b[0], b[2]), mma(right, a, b[1], b[3]);
}
