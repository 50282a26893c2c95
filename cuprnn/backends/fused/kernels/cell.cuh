// What a cell's header is given, and the header itself.
//
// A cell is a struct `Cell` with two functions. `context` gives it the layer's parameter vectors and
// the operations that need other threads: see `context.cuh`.
//
//   State forward(context, input, recurrent, old, record)
//       `input` and `recurrent` are the two shares of the pre-activations. It fills `record`.
//   State backward(context, record, old, dnew, dinput, drecurrent)
//       It fills `dinput` and `drecurrent`, and returns the gradient that reaches the old state
//       without passing through the recurrent product.
#pragma once

#include "activations.cuh"

constexpr int HIDDEN = SET_HIDDEN;  // H
constexpr int GATES = SET_GATES;    // G
constexpr bool HAS_C = SET_HAS_C;
constexpr bool HAS_EXTRA = SET_HAS_EXTRA;
constexpr int SEPARATE_GATE = SET_SEPARATE_GATE;  // the gate whose two shares are not simply added, or -1
constexpr int PRODUCTS = SET_PRODUCTS;            // recurrent products per step
constexpr bool PEEPHOLE = SET_PEEPHOLE, CELL_CLIP = SET_CELL_CLIP, LAYER_NORM = SET_LAYER_NORM;
constexpr bool LEARNED_STATE = SET_LEARNED_STATE;

struct State {
  Units h, c;
};

INLINE State where(bool flag, const State& yes, const State& no) {
  return {where(flag, yes.h, no.h), where(flag, yes.c, no.c)};
}

template <int N> struct Blocks {
  Units blocks[N];
  INLINE Units& operator[](int index) { return blocks[index]; }
  INLINE const Units& operator[](int index) const { return blocks[index]; }
};
using Gates = Blocks<GATES>;

// A layer norm's statistics for one row.
struct alignas(8) Moments {
  float mean, scale;
  INLINE Units normalise(const Units& a) const {
    return HALF ? a * scale - mean * scale : (a - mean) * scale;
  }
  // The gradient of a, from that of its normal and the row's means of that and of that times the normal.
  INLINE Units backward(const Units& d, const Units& normal, float mean_d, float mean_along) const {
    return d * scale - mean_d * scale - normal * (mean_along * scale);
  }
};

// What a step leaves for its backward, beside the old state.
struct Record {
  Gates gates;        // after their activation
  Units extra;        // the cell's own, if HAS_EXTRA
  Moments c_moments;  // if LAYER_NORM and HAS_C
};

// The parameters that have a value per unit, numbered in blocks of H. Absent ones take no number.
namespace vectors {
constexpr int BIAS = 0;  // both biases added, but the recurrent one of SEPARATE_GATE
constexpr int SEPARATE_BIAS = BIAS + GATES;
constexpr int PEEPHOLES = SEPARATE_BIAS + (SEPARATE_GATE >= 0);
constexpr int INPUT_GAIN = PEEPHOLES + 3 * PEEPHOLE;
constexpr int RECURRENT_GAIN = INPUT_GAIN + GATES * LAYER_NORM;
constexpr int C_GAIN = RECURRENT_GAIN + GATES * LAYER_NORM;
constexpr int C_BIAS = C_GAIN + (LAYER_NORM && HAS_C);
constexpr int FRESH_H = C_BIAS + (LAYER_NORM && HAS_C);
constexpr int FRESH_C = FRESH_H + LEARNED_STATE;
constexpr int COUNT = FRESH_C + (LEARNED_STATE && HAS_C);
static_assert(COUNT == SET_VECTORS);

// Whether its gradient comes from norms.cu, not from the time loop.
constexpr bool is_left_to_norms(int number) {
  return LAYER_NORM && (number < PEEPHOLES || (number >= INPUT_GAIN && number < C_GAIN));
}

// In the order of `KINDS` in parameters.py.
enum Parameter { WEIGHT_HH, BIAS_IH, BIAS_HH, WEIGHT_CH, LN_IH, LN_HH, LN_C, LN_C_BIAS, H0, C0, PARAMETERS };

// Where the parameters of evenly spaced layers or directions lie in the weights. -1 is absent.
struct Places {
  Index first[PARAMETERS], stride[PARAMETERS];
  INLINE Index of(Parameter parameter, int which) const {
    return first[parameter] + which * stride[parameter];
  }
};

// Calls `use(parameter, block)` for each block of H in the weights that vector `number` is the sum of.
template <class Use> INLINE void for_sources(int number, Use use) {
  if (number < SEPARATE_BIAS) {
    use(BIAS_IH, number);
    if (number != SEPARATE_GATE) use(BIAS_HH, number);
  } else if (number < PEEPHOLES) use(BIAS_HH, SEPARATE_GATE);
  else if (number < INPUT_GAIN) use(WEIGHT_CH, number - PEEPHOLES);
  else if (number < RECURRENT_GAIN) use(LN_IH, number - INPUT_GAIN);
  else if (number < C_GAIN) use(LN_HH, number - RECURRENT_GAIN);
  else if (number < C_BIAS) use(LN_C, 0);
  else if (number < FRESH_H) use(LN_C_BIAS, 0);
  else use(number < FRESH_C ? H0 : C0, 0);
}

// The thread's units of a vector.
template <class IsReal>
INLINE Units load(const Real* weights, const Places& places, int which, int number, int unit,
                  IsReal is_real) {
  Units sum = 0;
  for_sources(number, [&](Parameter parameter, int block) {
    const Index at = places.of(parameter, which);
    sum += for_units(
        [&](int u) { return at >= 0 && is_real(u) ? widen(weights[at + block * HIDDEN + unit + u]) : 0; });
  });
  return sum;
}
}  // namespace vectors

#include SET_CELL_HEADER
