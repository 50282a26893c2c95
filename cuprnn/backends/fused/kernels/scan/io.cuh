// What a scan's generated code reads and writes with. `cuprnn/backends/fused/scans/code.py` writes that code.
#pragma once

#include "batch.cuh"
#include "hash.cuh"
#include "operations.cuh"

enum class Combine { map, sum, max, prod };
// What a nest has a result for, and what it adds up, beside its other axes. `steps` are one sequence's.
enum class Axis { none, rows, sequences, steps };

template <class... Members> struct List {};

// x + −0 is x for every x, so the compiler leaves that addition out.
template <Combine HOW, class Value> INLINE Value neutral() {
  return HOW == Combine::max ? -op::infinity() : HOW == Combine::prod ? 1 : -0.0;
}

template <Combine HOW, class Value> INLINE Value combined(Value a, Value b) {
  return HOW == Combine::max ? larger(a, b) : HOW == Combine::prod ? a * b : a + b;
}

using Four = Vector<Scalar, 4>;

template <bool IS_UNCHANGING> INLINE Four four_at(const Scalar* first) {
  return IS_UNCHANGING ? load_unchanging(reinterpret_cast<const Four*>(first)) : load<Four>(first);
}

// One value, or four neighbours.
template <class... Values> INLINE void put_at(Scalar* first, Values... values) {
  store(first, Vector<Scalar, sizeof...(Values)>{values...});
}

template <class... Values> INLINE void add_to(Scalar* first, Values... values) {
  auto sums = load<Vector<Scalar, sizeof...(Values)>>(first);
  int index = 0;
  ((sums[index++] += values), ...);
  store(first, sums);
}

// The row that an element belongs to.
struct At {
  int row, time;
  int rank, sequence;  // its sequence among the batch's, and among the caller's
  int owner;           // which of the loop's private arrays are its own
  int parity;          // the half of a state that holds the old value
  int slot;            // its place among the rows that its block takes at once
};

#include "generated.cuh"
// After the generated header, which gives them BUFFERS and STATES.
#include "buffers.cuh"
#include "states.cuh"

struct Arguments {
  Batch batch;
  Noise noise;
  States states;
  Buffers buffers;
  Index sizes[SIZES];  // the named ones
  Index rows, chains, directions, reversed, layer;
  Index* arrivals;                      // of the grid's loop: (chains,) zeros
  Index stage, first_direction, blocks;  // outside the loop
  Index wide_gradients, accumulate;     // of dw
  double scale;
};

struct Io : BufferIo {
  const Arguments& args;
  const Word key;
  const int slice;

  // With a single chain, every address is a constant.
  INLINE Io(const Arguments& args, int member, int direction, int slice = 0)
      : BufferIo{args.buffers, HAS_CHAINS ? member : 0, HAS_CHAINS ? direction : 0},
        args(args),
        key(args.noise.key(member, args.layer)),
        slice(slice) {}

  INLINE int size(int number) const { return args.sizes[number]; }
  INLINE Scalar* chip() const { return &shared_memory<Scalar>(); }
  INLINE bool from_the_end() const { return (direction || args.reversed) != BACKWARD; }

  template <bool wide> INLINE Scalar unchanging(int buffer, Index at) const {
    if constexpr (wide || !HALF) return load_unchanging(start<Scalar>(buffer) + at);
    else return widen(Half{load_unchanging(start<unsigned short>(buffer) + at)});
  }

  // A gradient that the caller has left out is zeros.
  INLINE Scalar optional(int buffer, Index at) const {
    return buffers.first[buffer] ? unchanging<false>(buffer, at) : 0;
  }

  INLINE Scalar flag(int buffer, int row, Flag which) const {
    return (load_unchanging(start<Word>(buffer) + row) & which) != 0;
  }

  INLINE Word noise_row(const At& at, int purpose) const {
    return args.noise.of_row(key, direction, purpose, at.time, at.sequence);
  }

  INLINE Scalar hits(const At& at, int purpose, int column) const {
    return args.noise.hits(noise_row(at, purpose), purpose, column);
  }

  INLINE Scalar uniform(const At& at, int purpose, int column) const {
    return Noise::uniform(noise_row(at, purpose), column);
  }

  INLINE Index in_state(const At& at, int width, int column) const {
    return args.states.row(args.batch, member, args.layer * args.directions + direction, at.rank) * width + column;
  }

  INLINE Scalar enter(int state, const At& at, int width, int column) const {
    return args.states.read(state, in_state(at, width, column));
  }

  INLINE void leave(int state, const At& at, int width, int column, Scalar value) const {
    const bool is_cut = args.states.is_cut(args.batch, member, at.rank);
    args.states.write(state, in_state(at, width, column), is_cut ? 0 : value);
  }

  INLINE void write_gradient(int buffer, Index at, Scalar value) const {
    void* const dw = start<char>(buffer);
    const Scalar earlier = args.accumulate ? read_either(dw, at, args.wide_gradients) : 0;
    write_either(dw, at, args.wide_gradients, earlier + Scalar(args.scale) * value);
  }

  // The directions are launched in turn, and the second adds to the first.
  INLINE void write_dx(int buffer, Index at, Scalar value) const {
    direction ? add<false>(buffer, at, value) : write<false>(buffer, at, value);
  }

  INLINE At at(int rank, int time, int parity = 0) const {
    return {args.batch.first_row(time) + rank, time, rank, args.batch.caller(rank), rank * SLICES + slice, parity};
  }
};
