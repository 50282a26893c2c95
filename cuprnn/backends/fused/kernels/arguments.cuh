// What one pass over one layer is given. N rows, B sequences, D directions; sequences are longest first.
#pragma once

#include "cell.cuh"

enum class Mode { infer, train, trace, backward };
constexpr Mode MODE = Mode::SET_MODE;
constexpr bool BACKWARD = MODE == Mode::backward;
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
constexpr int ACTIVATED = TAPED && LAYER_NORM ? RECURRENT + GATES : INPUT;  // the gates
constexpr int COUNT = TAPED ? RECURRENT + 2 * GATES * LAYER_NORM : GATES;
static_assert(COUNT == SET_SLOTS);
}  // namespace slots

using RowMoments = Moments[3];  // of Wx, Rh and c
enum Flag { UNMASKED = 1, RESTARTS = 2 };

// Field for field as recurrence.py packs them. Backward reads "gradient of" into the state and y.
struct Arguments {
  Index parameter_at[2][vectors::PARAMETERS];  // by direction, offsets into `weights`; -1 if absent
  Index directions, reversed, sequences, steps, rows;
  Index state_at;              // the layer's offset into each state
  Index learned_h, learned_c;  // whether the sequences start from the learned state
  Index gradients_are_float, accumulate;
  Index groups, first_direction;  // groups per direction, and this launch's first
  Word dropout_threshold, zoneout_threshold;
  float dropout_scale, zoneout, cell_clip, epsilon, gradient_scale;

  // From here on they differ from call to call.
  const Word* noise_key;   // (1,)
  const Index* lengths;    // (B,), or null if all are `steps`
  const Index* offsets;    // (steps + 1,) each step's first row; null likewise
  const Index* callers;    // (B,) each sequence's number for the random masks, or null if it is its place
  const bool* mask;        // (N,)
  const bool* restart;     // (D, N)
  const Real* weights;     // the flat vector
  void* gradients;         // laid out like `weights`, or null
  const Real* first_h;     // (L·D, B, H) where the pass starts, or null for zeros
  const float* first_c;    // (L·D, B, H) likewise
  Real* last_h;            // (L·D, B, H) where it ends
  float* last_c;           // (L·D, B, H)
  const Real* forward_h0;  // (L·D, B, H) or null, if BORROWS_Y
  const Real* forward_y;   // (N, D, PITCH), if BORROWS_Y

  Real* y;              // (N, D, PITCH); backward: may be null
  Real* tape;           // (D, N, slots::COUNT, PITCH)
  RowMoments* moments;  // (D, N)
  float* traced_c;      // (N, D, PITCH)

  Words<4>* fragments;  // (D, MEMBERS, CHUNKS, M_TILES, 2, THREADS) R in the order that threads hold it
  Word* operand_rings;  // (D, tiles, RING_SLOTS, SPLIT, SLICE_WORDS)
  Word* total_rings;    // (D, groups, RING_SLOTS, ROWS, MEMBERS, 4)
  Units* parked;        // (D, tiles, MEMBERS, 2, CELL_THREADS) the states of interleaved tiles
  float* partials;      // (D, groups, ROWS, vectors::COUNT, PITCH) the vectors' gradients, not yet added up
  Word* flags;          // (D, N) `mask` and `restart` in a size that can be copied asynchronously
};
