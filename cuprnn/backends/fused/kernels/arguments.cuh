// What a time loop is given. N rows, B sequences, D directions; sequences are longest first.
//
// It runs S strands side by side. They are one layer's directions or, if STACKED, all the layers of a stack,
// each some steps behind the one that feeds it.
#pragma once

#include "cell.cuh"

enum class Mode { infer, train, trace, backward };
constexpr Mode MODE = Mode::SET_MODE;
constexpr bool BACKWARD = MODE == Mode::backward;
constexpr bool STACKED = SET_STACKED;
constexpr bool MASK = SET_MASK, RESTART = SET_RESTART;
constexpr bool RECURRENT_DROPOUT = SET_RECURRENT_DROPOUT, ZONEOUT = SET_ZONEOUT;
// Every old h can be found in y. So the tape has no slot for it, and gets it in the place of c after
// backward.
constexpr bool BORROWS_Y = SET_BORROWS_Y;

constexpr int PITCH = ceil_div(HIDDEN, 8) * 8;  // H padded, so that every block of units is aligned

// A row of the tape is SLOTS blocks of PITCH. Backward leaves the factors of the weight gradients in it.
namespace slots {
constexpr bool TAPED = MODE == Mode::train || BACKWARD;
constexpr int INPUT = 0;  // Wx; after backward, its gradient
constexpr int OLD_H = INPUT + GATES;
constexpr int OLD_C = OLD_H + !BORROWS_Y;
constexpr int EXTRA = OLD_C + HAS_C;
constexpr int RECURRENT = EXTRA + HAS_EXTRA;  // with a layer norm, Rh; after backward, its gradient
constexpr int ACTIVATED =
    TAPED && LAYER_NORM ? RECURRENT + GATES : INPUT;  // the gates; after the loop, their gradient
constexpr int COUNT = TAPED ? RECURRENT + 2 * GATES * LAYER_NORM : GATES;
static_assert(COUNT == SET_SLOTS);
}  // namespace slots

using RowMoments = Moments[3];  // of Wx, Rh and c
enum Flag { UNMASKED = 1, RESTARTS = 2 };

// Only the rows that a launch runs need exist. Backward's y is its gradient, and may be null.
struct Strand {
  Real* y;              // (N, D, PITCH), from the strand's own direction on
  Real* tape;           // (N, slots::COUNT, PITCH)
  RowMoments* moments;  // (N,)
};

// Field for field as recurrence.py packs them. Backward reads "gradient of" into the state.
struct Arguments {
  vectors::Places parameters;  // by strand
  Index strands, reversed, sequences;
  Index steps, rows;           // with `lengths`, steps is unused and rows may be more than the batch has
  Index layer;                 // of the first strand
  Index learned_h, learned_c;  // whether the sequences start from the learned state
  Index gradients_are_float, accumulate;
  Index groups, first_strand;  // groups per strand, and this launch's first
  Index wave, span;            // if STACKED: the launch's number, and the steps that a strand takes in one
  Index norm_blocks;           // that norms.cu has for each strand
  Index partial_rows;  // the vectors' gradients come in so many parts: from those blocks, then from the loop
  Word dropout_threshold, zoneout_threshold;
  float dropout_scale, zoneout, cell_clip, epsilon, gradient_scale;

  // From here on they differ from call to call.
  const Index* lengths;    // (B,), or null if all are `steps`
  const Index* offsets;    // (steps + 1,) each step's first row; null likewise
  const Index* callers;    // (B,) each sequence's number for the random masks, or null if it is its place
  const bool* mask;        // (used rows,)
  const bool* restart;     // (D, used rows)
  bool* mask_copy;         // the same for backward, or null
  bool* restart_copy;      // likewise
  const Real* weights;     // the flat vector
  void* gradients;         // laid out like `weights`, or null
  const Real* first_h;     // (L·D, B, H) where the pass starts, or null for zeros
  const float* first_c;    // (L·D, B, H) likewise
  Real* last_h;            // (L·D, B, H) where it ends, and where it rests between waves
  float* last_c;           // (L·D, B, H)
  Real* narrow_c;          // (L·D, B, H) last_c once more, or null
  const Real* forward_h0;  // (L·D, B, H) or null, if BORROWS_Y
  const Word* noise_key;   // (1,)
  const Real* forward_y;   // (N, D, PITCH), if BORROWS_Y
  float* traced_c;         // (N, D, PITCH)

  Words<4>* fragments;  // (S, MEMBERS, CHUNKS, M_TILES, 2, THREADS) R in the order that threads hold it
  Word* operand_rings;  // (S, tiles, RING_SLOTS, SPLIT, SLICE_WORDS)
  Word* total_rings;    // (S, groups, RING_SLOTS, ROWS, MEMBERS, 4)
  Units* parked;        // (S, tiles, MEMBERS, 2, CELL_THREADS) the states of interleaved tiles
  float* partials;      // (S, partial_rows, vectors::COUNT, PITCH) the vectors' gradients, not yet added up
  Word* flags;          // (D, N) `mask` and `restart` in a size that can be copied asynchronously

  Strand strand[STACKED ? 8 : 2];

  INLINE int directions() const { return STACKED ? 1 : int(strands); }
  INLINE Index used_steps() const { return lengths ? lengths[0] : steps; }
  INLINE Index used_rows() const { return lengths ? offsets[lengths[0]] : rows; }
  // By earlier waves.
  INLINE int steps_done(int strand) const {
    return STACKED ? int(span) * (int(wave) - (BACKWARD ? int(strands) - 1 - strand : strand)) : 0;
  }
  INLINE float* partials_at(int strand, Index row) const {
    return partials + (strand * partial_rows + row) * vectors::COUNT * PITCH;
  }
  // Where a sequence starts in a state.
  INLINE Index state_at(int strand, Index sequence) const {
    return ((layer * directions() + strand) * sequences + sequence) * HIDDEN;
  }
};
