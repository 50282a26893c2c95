// Activations, each with its derivative written in terms of its output.
#pragma once

#include "units.cuh"

namespace activation {

constexpr float LOG2_E = 1.44269504f;

struct tanh {
  static INLINE float value(float a) { return HALF ? rough_tanh(a) : tanhf(a); }
  static INLINE float slope(float y) { return 1 - y * y; }
};

struct sigmoid {
  static INLINE float value(float a) {
    return HALF ? 0.5f * rough_tanh(0.5f * a) + 0.5f : quick_reciprocal(1 + quick_exp2(-LOG2_E * a));
  }
  static INLINE float slope(float y) { return y - y * y; }
};

struct relu {
  static INLINE float value(float a) { return a < 0 ? 0 : a; }
  static INLINE float slope(float y) { return y > 0; }
};

struct softsign {
  static INLINE float value(float a) { return a * quick_reciprocal(1 + fabsf(a)); }
  static INLINE float slope(float y) { return (1 - fabsf(y)) * (1 - fabsf(y)); }
};

struct identity {
  static INLINE float value(float a) { return a; }
  static INLINE float slope(float) { return 1; }
};

template <int DIVISOR> struct hard_sigmoid {
  static INLINE float value(float a) { return clip(a * (1.0f / DIVISOR) + 0.5f, 0, 1); }
  static INLINE float slope(float y) { return y > 0 && y < 1 ? 1.0f / DIVISOR : 0; }
};
using hard_sigmoid_5 = hard_sigmoid<5>;
using hard_sigmoid_6 = hard_sigmoid<6>;

template <class Scalar> struct OnUnits {
  static INLINE Units value(const Units& a) {
    return for_units([&](int u) { return Scalar::value(a[u]); });
  }
  static INLINE Units slope(const Units& y) {
    return for_units([&](int u) { return Scalar::slope(y[u]); });
  }
};

}  // namespace activation

using Act = activation::OnUnits<activation::SET_ACTIVATION>;
using Gate = activation::OnUnits<activation::SET_GATE_ACTIVATION>;
