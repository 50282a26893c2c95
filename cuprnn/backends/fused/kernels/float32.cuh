// float32 products on tensor cores, which keep only a factor's high 11 bits.
//
// a·b = high(a)·high(b) + low(a)·b + high(a)·low(b). The first term is a TF32 mma. The other two are
// 2¹¹ times smaller, so bfloat16 is enough for them, and one mma takes both.
#pragma once

#include "primitives.cuh"

struct Factor {
  Word high, correction;
};

// `whole` rounded to 11 bits. Veltkamp's split is the QUICK one, but overflows beyond 4e34.
template <bool QUICK> INLINE float high_part(float whole) {
  return QUICK ? fmaf(whole, -8192, whole * 8193) : float_of(bits_of(whole) + 0x1000 & 0xFFFFE000);
}

template <bool QUICK> INLINE Factor split_a(Word a) {
  const float whole = float_of(a), high = high_part<QUICK>(whole);
  return {bits_of(high), pack_bfloat16(whole - high, high)};
}

template <bool QUICK> INLINE Factor split_b(Word b) {
  const float whole = float_of(b), high = high_part<QUICK>(whole);
  return {bits_of(high), pack_bfloat16(whole, whole - high)};
}

// Adds a·b[n] to the sum of `sums[n]` and `corrections[n]`, which may be the same. `b(n, i)` gives b's words.
template <bool QUICK, int N, class B>
INLINE void mma_float32(float (&sums)[N][4], float (&corrections)[N][4], const Words<4>& a, B b) {
  Words<4> high, correction;
  EACH(i, 4) high[i] = split_a<QUICK>(a[i]).high, correction[i] = split_a<QUICK>(a[i]).correction;
  EACH(n, N)
    mma_bfloat16(corrections[n], correction, split_b<QUICK>(b(n, 0)).correction,
                 split_b<QUICK>(b(n, 1)).correction);
  EACH(n, N) mma_tf32(sums[n], high, split_b<QUICK>(b(n, 0)).high, split_b<QUICK>(b(n, 1)).high);
}
