// The element-wise operations of a cell's graph. The half types use the GPU's approximations, which are as
// exact as they are. TF32 uses those that are good to a few units in a float's last place.
#pragma once

#include "real.cuh"

namespace op {

constexpr bool DOUBLE = PRECISION == Precision::float64;
constexpr bool ROUNDS = HALF || PRECISION == Precision::tf32;
constexpr float LOG2_E = 1.44269504f;

#define UNARY(name, expression) \
  INLINE Scalar name(Scalar a) { return expression; }
#define BINARY(name, expression) \
  INLINE Scalar name(Scalar a, Scalar b) { return expression; }
#define LIBRARY(name, function) UNARY(name, DOUBLE ? Scalar(::function(double(a))) : ::function##f(float(a)))

INLINE Scalar nan() { return float_of(0x7FC00000); }
INLINE Scalar infinity() { return float_of(0x7F800000); }

// The compiler may fuse a product into a sum in one place and not in another, so that a value differs from itself.
#if SET_SAME_BITS
BINARY(add, unfused_add(a, b))
BINARY(subtract, unfused_add(a, -b))
#else
BINARY(add, a + b)
BINARY(subtract, a - b)
#endif
BINARY(multiply, (a * b))
BINARY(divide, ROUNDS ? a * quick_reciprocal(b) : a / b)
BINARY(exact_divide, a / b)
BINARY(power, DOUBLE ? Scalar(::pow(double(a), double(b))) : ::powf(a, b))
BINARY(arctan2, DOUBLE ? Scalar(::atan2(double(a), double(b))) : ::atan2f(a, b))
BINARY(hypot, DOUBLE ? Scalar(::hypot(double(a), double(b))) : ::hypotf(a, b))
BINARY(fmod, DOUBLE ? Scalar(::fmod(double(a), double(b))) : ::fmodf(a, b))
// NaN stays NaN, which fmax and fmin would drop.
BINARY(maximum, a > b || a != a ? a : b)
BINARY(minimum, a < b || a != a ? a : b)
BINARY(less, a < b)
BINARY(less_equal, a <= b)
BINARY(equal, a == b)
BINARY(not_equal, a != b)

UNARY(negative, -a)
UNARY(sign, a > 0 ? 1 : a < 0 ? -1 : a)
UNARY(stop_gradient, a)
UNARY(to_float32, float(a))
UNARY(to_float64, a)
UNARY(exp, ROUNDS ? quick_exp2(LOG2_E * float(a)) : DOUBLE ? Scalar(::exp(double(a))) : ::expf(a))
UNARY(log, HALF ? quick_log2(a) / LOG2_E : DOUBLE ? Scalar(::log(double(a))) : ::logf(a))
UNARY(sqrt, HALF ? quick_sqrt(a) : DOUBLE ? Scalar(::sqrt(double(a))) : ::sqrtf(a))
UNARY(cos, HALF ? quick_cos(a) : DOUBLE ? Scalar(::cos(double(a))) : ::cosf(a))
UNARY(tanh, HALF ? rough_tanh(a) : DOUBLE ? Scalar(::tanh(double(a))) : ::tanhf(a))
LIBRARY(abs, fabs)
LIBRARY(cbrt, cbrt)
LIBRARY(expm1, expm1)
LIBRARY(log1p, log1p)
// The library's double misses some powers of two by a unit, which `floor` would show.
UNARY(log2, !DOUBLE                                  ? ::log2f(a)
            : ::exp2(::rint(::log2(double(a)))) == a ? ::rint(::log2(double(a)))
                                                     : ::log2(double(a)))
LIBRARY(log10, log10)
LIBRARY(sin, sin)
LIBRARY(tan, tan)
LIBRARY(arcsin, asin)
LIBRARY(arccos, acos)
LIBRARY(arctan, atan)
LIBRARY(sinh, sinh)
LIBRARY(cosh, cosh)
LIBRARY(arcsinh, asinh)
LIBRARY(arccosh, acosh)
LIBRARY(arctanh, atanh)
LIBRARY(floor, floor)
LIBRARY(ceil, ceil)
LIBRARY(rint, rint)
LIBRARY(trunc, trunc)

#undef UNARY
#undef BINARY
#undef LIBRARY

INLINE Scalar sigmoid(Scalar a) {
  if constexpr (HALF) return 0.5f * rough_tanh(0.5f * a) + 0.5f;
  else if constexpr (DOUBLE) return 1 / (1 + exp(-a));
  else return quick_reciprocal(1 + quick_exp2(-LOG2_E * a));
}

// Unlike a product with the condition, this keeps NaN out.
INLINE Scalar where(Scalar condition, Scalar yes, Scalar no) { return condition != 0 ? yes : no; }

}  // namespace op
