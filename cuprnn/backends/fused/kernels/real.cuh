// `Real`, the type that arrays are stored in. All arithmetic is in float.
#pragma once

#include "primitives.cuh"

enum class Precision { float16, bfloat16, tf32, float32 };
constexpr Precision PRECISION = Precision::SET_PRECISION;
constexpr bool HALF = PRECISION == Precision::float16 || PRECISION == Precision::bfloat16;

template <bool half> struct Storage {
  using Bits = Word;
};
template <> struct Storage<true> {
  using Bits = unsigned short;
};
struct Real {
  Storage<HALF>::Bits bits;
};

constexpr int PER_WORD = sizeof(Word) / sizeof(Real);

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

INLINE float widen(Real value) { return unpack_word(value.bits, 0); }

INLINE Real narrow(float value) {
  const float pair[] = {value, 0};
  return {Storage<HALF>::Bits(pack_word(pair))};
}

// A word as a factor of a product. The tensor cores would cut TF32 off instead of rounding it.
INLINE Word as_factor(Word word) {
  return PRECISION == Precision::tf32 ? round_to_tf32(float_of(word)) : word;
}
