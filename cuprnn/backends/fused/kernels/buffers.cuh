// The arrays that generated code names by number. BUFFERS comes from the generated header.
#pragma once

#include "real.cuh"

// Every member and direction has buffers of its own.
struct Buffers {
  char* first[BUFFERS];
  Index direction_strides[BUFFERS], member_strides[BUFFERS];  // bytes
};

// The part of generated code's `io` that reads and writes.
struct BufferIo {
  const Buffers& buffers;
  const int member, direction;

  template <class Value> INLINE Value* start(int buffer) const {
    const Index distance =
        member * buffers.member_strides[buffer] + direction * buffers.direction_strides[buffer];
    return reinterpret_cast<Value*>(buffers.first[buffer] + distance);
  }

  template <bool wide> INLINE Scalar read(int buffer, Index at) const {
    return widen(start<Element<wide>>(buffer)[at]);
  }

  template <bool wide> INLINE void write(int buffer, Index at, Scalar value) const {
    assign(start<Element<wide>>(buffer)[at], value);
  }

  template <bool wide> INLINE void add(int buffer, Index at, Scalar value) const {
    write<wide>(buffer, at, read<wide>(buffer, at) + value);
  }
};
