// Plain types that every kernel uses.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
// An unrolled loop: an array stays in registers only if every index is a constant.
#define EACH(index, count) UNROLL for (int index = 0; index < (count); index++)

using Word = unsigned;
using Index = long long;

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int at_least(int floor, int value) { return value < floor ? floor : value; }
constexpr int at_most(int ceiling, int value) { return value > ceiling ? ceiling : value; }

template <bool first, class First, class Second> struct Choice {
  using Type = First;
};
template <class First, class Second> struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool first, class First, class Second> using Either = typename Choice<first, First, Second>::Type;

// N values that move as one, in accesses of up to 16 bytes.
template <class Value, int N> struct alignas(at_most(16, N * sizeof(Value))) Vector {
  Value values[N];
  INLINE Value& operator[](int index) { return values[index]; }
  INLINE const Value& operator[](int index) const { return values[index]; }
};

template <int N> using Words = Vector<Word, N>;

template <class Moved> INLINE Moved load(const void* source) { return *static_cast<const Moved*>(source); }
template <class Moved> INLINE void store(void* target, const Moved& value) {
  *static_cast<Moved*>(target) = value;
}
