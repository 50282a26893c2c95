// `Units`: one value for each of a thread's WIDTH neighbouring hidden units, with NumPy-like arithmetic.
#pragma once

#include "real.cuh"

constexpr int WIDTH = SET_WIDTH;

struct Units : Vector<float, WIDTH> {
  Units() = default;
  INLINE Units(float value) {
    EACH(u, WIDTH) values[u] = value;
  }
};

template <class Function> INLINE Units for_units(Function value_of) {
  Units result;
  EACH(u, WIDTH) result[u] = value_of(u);
  return result;
}

#define DEFINE_OPERATOR(op)                                  \
  INLINE Units operator op(const Units& a, const Units& b) { \
    return for_units([&](int u) { return a[u] op b[u]; });   \
  }                                                          \
  INLINE void operator op## = (Units & a, const Units& b) { a = a op b; }
DEFINE_OPERATOR(+)
DEFINE_OPERATOR(-)
DEFINE_OPERATOR(*)

// Unlike a product with the flag, this keeps NaN out.
INLINE Units where(bool flag, const Units& yes, const Units& no) {
  return for_units([&](int u) { return flag ? yes[u] : no[u]; });
}

INLINE float total(const Units& a) {
  float sum = a[0];
  EACH(u, WIDTH - 1) sum += a[u + 1];
  return sum;
}

// NaN stays NaN, which fminf and fmaxf would drop.
INLINE float clip(float a, float low, float high) { return a < low ? low : a > high ? high : a; }

INLINE Units clip(const Units& a, float limit) {
  return for_units([&](int u) { return clip(a[u], -limit, limit); });
}

// Units as they lie in memory.
constexpr int PACKED_WORDS = WIDTH / PER_WORD;
using Packed = Words<PACKED_WORDS>;

INLINE Packed pack(const Units& a) {
  Packed packed;
  EACH(w, PACKED_WORDS) packed[w] = pack_word(a.values + w * PER_WORD);
  return packed;
}

INLINE Units unpack(const Packed& packed) {
  return for_units([&](int u) { return unpack_word(packed[u / PER_WORD], u % PER_WORD); });
}

INLINE Units rounded(const Units& a) { return unpack(pack(a)); }
