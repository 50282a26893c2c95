// `Units`: one value for each of a thread's WIDTH neighbouring hidden units.
#pragma once

#include "operations.cuh"

constexpr int WIDTH = SET_WIDTH;

struct Units : Vector<float, WIDTH> {
  Units() = default;
  INLINE Units(float value) {
    EACH(u, WIDTH) values[u] = value;
  }
};

template <int N> struct Blocks {
  Units blocks[at_least(1, N)];
  INLINE Units& operator[](int index) { return blocks[index]; }
  INLINE const Units& operator[](int index) const { return blocks[index]; }
};

template <class Function> INLINE Units for_units(Function value_of) {
  Units result;
  EACH(u, WIDTH) result[u] = value_of(u);
  return result;
}

INLINE Units operator+(const Units& a, const Units& b) {
  return for_units([&](int u) { return a[u] + b[u]; });
}

INLINE float largest(float a) { return a; }
template <class... Others> INLINE float largest(float a, Others... others) {
  return op::maximum(a, largest(others...));
}

// Has the value computed by now, and not later where it is used.
INLINE void pin(Units& a) {
  EACH(u, WIDTH) a[u] = float_of(opaque(bits_of(a[u])));
}

// Units as they lie in memory.
constexpr int PACKED_WORDS = WIDTH / PER_WORD;
using Packed = Words<PACKED_WORDS>;

INLINE Packed pack(const Units& a) {
  Packed packed;
  EACH(w, PACKED_WORDS) packed[w] = pack_word(a.values + w * PER_WORD);
  return packed;
}

// A value may outgrow float16, and an infinity on the tape would turn its vanished gradient into NaN.
INLINE Packed pack_finite(const Units& a) {
  if constexpr (PRECISION != Precision::float16) return pack(a);
  Packed packed;
  EACH(w, PACKED_WORDS) packed[w] = pack_finite_float16(a[w * PER_WORD], a[w * PER_WORD + PER_WORD - 1]);
  return packed;
}

INLINE Units unpack(const Packed& packed) {
  return for_units([&](int u) { return unpack_word(packed[u / PER_WORD], u % PER_WORD); });
}

// For a half type: float16 has three bits more than bfloat16, for values that need no range.
INLINE Packed pack_as_float16(const Units& a) {
  Packed packed;
  EACH(w, PACKED_WORDS) packed[w] = pack_float16(a[w * PER_WORD], a[w * PER_WORD + PER_WORD - 1]);
  return packed;
}

INLINE Units unpack_as_float16(const Packed& packed) {
  return for_units([&](int u) { return unpack_float16(packed[u / PER_WORD], u % PER_WORD); });
}

// A gate above one half is taped as its distance to a little over 1, which is negative. So it keeps its digits at
// both ends.
constexpr float OVER_ONE = 1 + 0x1p-23f;

INLINE Units from_nearer_end(const Units& gate) {
  return for_units([&](int u) { return gate[u] - float(gate[u] > 0.5f) * OVER_ONE; });
}

INLINE Units as_gate(const Units& distance) {
  return for_units([&](int u) { return distance[u] + float(distance[u] < 0) * OVER_ONE; });
}

// For a half type: the high or the low 16 bits of each float. So two slots of the tape hold all of them, in a
// way that does not depend on WIDTH, in which the two passes may differ.
INLINE Packed pack_bits(const Units& a, int is_low) {
  Packed packed;
  EACH(w, PACKED_WORDS) {
    const Word even = bits_of(a[w * PER_WORD]), odd = bits_of(a[w * PER_WORD + PER_WORD - 1]);
    packed[w] = is_low ? even & 0xFFFF | odd << 16 : even >> 16 | odd & 0xFFFF0000;
  }
  return packed;
}

INLINE Units unpack_bits(const Packed& high, const Packed& low) {
  return for_units([&](int u) {
    const int w = u / PER_WORD;
    return float_of(u % 2 ? high[w] & 0xFFFF0000 | low[w] >> 16 : high[w] << 16 | low[w] & 0xFFFF);
  });
}
