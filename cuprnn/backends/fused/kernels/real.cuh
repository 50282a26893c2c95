// `Real`, the type that the weights and rows are stored in, and `Scalar`, that of all arithmetic.
#pragma once

#include "primitives.cuh"

enum class Precision { float16, bfloat16, tf32, float32, float64 };
constexpr Precision PRECISION = Precision::SET_PRECISION;
constexpr bool HALF = PRECISION == Precision::float16 || PRECISION == Precision::bfloat16;

struct Half {
  unsigned short bits;
};
using Scalar = Either<PRECISION == Precision::float64, double, float>;
using Real = Either<HALF, Half, Scalar>;
template <bool wide> using Element = Either<wide, Scalar, Real>;

constexpr int PER_WORD = HALF ? 2 : 1;

// `values` points to PER_WORD floats.
INLINE Word pack_word(const float* values) {
  if constexpr (PRECISION == Precision::float16) return pack_float16(values[0], values[1]);
  else if constexpr (PRECISION == Precision::bfloat16) return pack_bfloat16(values[0], values[1]);
  else return bits_of(values[0]);
}

INLINE float unpack_word(Word word, int part) {
  if constexpr (PRECISION == Precision::float16) return unpack_float16(word, part);
  else if constexpr (PRECISION == Precision::bfloat16)
    return float_of(part ? word & 0xFFFF0000u : word << 16);
  else return float_of(word);
}

// PER_WORD elements that need not be aligned as a word is.
INLINE Word word_of(const Half* pair) { return pair[0].bits | Word(pair[1].bits) << 16; }
INLINE Word word_of(const float* value) { return bits_of(*value); }

INLINE Scalar widen(Scalar value) { return value; }
INLINE Scalar widen(Half value) { return unpack_word(value.bits, 0); }

INLINE void assign(Scalar& target, Scalar value) { target = value; }
INLINE void assign(Half& target, Scalar value) {
  const float pair[] = {float(value), 0};
  target.bits = pack_word(pair);
}

// A computed index never leaves its table. NaN counts as 0.
INLINE int clamped(Scalar index, int size) { return index >= size ? size - 1 : index > 0 ? int(index) : 0; }

// For arrays whose type only the call knows.
INLINE Scalar read_either(const void* array, Index at, bool wide) {
  return wide ? static_cast<const Scalar*>(array)[at] : widen(static_cast<const Real*>(array)[at]);
}

INLINE void write_either(void* array, Index at, bool wide, Scalar value) {
  if (wide) static_cast<Scalar*>(array)[at] = value;
  else assign(static_cast<Real*>(array)[at], value);
}

// For a half type or TF32.
INLINE void mma(float (&sums)[4], const Words<4>& a, Word b0, Word b1) {
  (PRECISION == Precision::float16 ? mma_float16 : HALF ? mma_bfloat16 : mma_tf32)(sums, a, b0, b1);
}

// A word as a factor of an MMA. The tensor cores would cut TF32 off instead of rounding it.
INLINE Word as_factor(Word word) {
  return PRECISION == Precision::tf32 ? round_to_tf32(float_of(word)) : word;
}
