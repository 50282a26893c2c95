// A cell's generated header, and what that may use. `cuprnn/backends/fused/codegen/cell.py` writes it.
//
// Every value is a block of at most HIDDEN units, of which a thread has WIDTH, or one number for the row.
// `Cell::iterate(io, carried)` ends the step `io.before` and begins the step `io.after`. Between two
// iterations the operand of the AWAITED_ROUND of GEMMs travels and is multiplied. `carried` starts and ends
// as the states or their gradients.
#pragma once

#include "units.cuh"

// Some columns of y, or of the further value `shown` − 1.
struct Span {
  int shown, start, width;
};

struct StateBlock {
  int state, start, width, state_width;
};

struct StagedBlock {
  int is_after, slot, width;  // the slot is the tape's
};

// A block of the operand, or of the accumulators.
struct GemmBlock {
  int gemm, width;
};

// Element (k, n) takes unit k of a block of the operand to unit n of a block of accumulators.
struct MatrixBlock {
  int source;
  Index offset;
  int k_stride, n_stride, depth, width;
};

// Where the product of x for a slot of the tape is summed, in a loop that has the input GEMM inside.
struct FeedSlot {
  int block;    // of accumulators, or −1 if it is added into the recurrent product's
  int is_kept;  // backward reads it from the tape
};

enum Home { IN_WEIGHTS, DERIVED, CONSTANT };
struct Source {
  int home;
};

#include "generated.cuh"

constexpr int PITCH = ceil_div(HIDDEN, 8) * 8;  // so that every block of units is aligned

using Operand = Blocks<OPERAND_BLOCKS>;
using Product = Blocks<ACCUMULATOR_BLOCKS>;

// Finds the parameters. `offsets` is (SOURCES,), in bytes from each one's home.
struct Parameters {
  const char* homes[2];
  const Index* offsets;

  INLINE const char* start(int number) const {
    const int home = source(number).home;
    return (home == CONSTANT ? nullptr : home == DERIVED ? homes[1] : homes[0]) + offsets[number];
  }

  template <bool wide> INLINE float read(int number, Index at) const {
    return widen(reinterpret_cast<const Element<wide>*>(start(number))[at]);
  }
};
