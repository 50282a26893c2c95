// From a layer's y to its output, or back: merging the directions, dropout, and cutting off the padding.
#include "hash.cuh"
#include "real.cuh"

enum class Merge { concat, sum, mean, mul };
constexpr Merge MERGE = Merge::SET_MERGE;
constexpr bool BACKWARD = SET_BACKWARD, DROPS = SET_DROPS;
constexpr int HIDDEN = SET_HIDDEN, DIRECTIONS = SET_DIRECTIONS, OUTPUT_PITCH = SET_OUTPUT_PITCH;
constexpr int PITCH = ceil_div(HIDDEN, 8) * 8, Y_PITCH = DIRECTIONS * PITCH;
constexpr int OUTPUTS = MERGE == Merge::concat ? DIRECTIONS * HIDDEN : HIDDEN;
constexpr int THREADS = 256, WARPS = THREADS / 32, AT_ONCE = 8;

struct Arguments {
  Index layer, sequences, rows;
  Index first_step, steps;  // with `lengths`, it takes all steps and clears the spare rows
  Word threshold;
  float scale;
  const Word* noise_key;  // (1,)
  const Index* lengths;   // (B,), or null if all are equal
  const Index* offsets;   // (lengths[0] + 1,) each step's first row; null likewise
  const Index* callers;   // (B,) each sequence's number for the mask, or null if it is its place
  const Real* y;          // (N, D, PITCH); backward needs it for `mul` alone
  const Real* doutput;    // (N, OUTPUT_PITCH), backward
  Real* target;           // (N, OUTPUT_PITCH) the output; backward: (N, D, PITCH) dy
};

struct Link {
  const Arguments& args;
  const Index row;
  const Word noise_row;

  INLINE float output(int column) const {
    if (column >= OUTPUTS) return 0;
    if constexpr (MERGE == Merge::concat) return after_dropout(y(column / HIDDEN, column % HIDDEN), column);
    const float first = y(0, column), second = y(1, column);
    return after_dropout(MERGE == Merge::mul ? first * second : SHARE * first + SHARE * second, column);
  }

  INLINE float dy(int direction, int unit) const {
    if (unit >= HIDDEN) return 0;
    const int column = MERGE == Merge::concat ? direction * HIDDEN + unit : unit;
    const float slope = MERGE == Merge::mul ? y(1 - direction, unit) : SHARE;
    return slope * after_dropout(widen(args.doutput[row * OUTPUT_PITCH + column]), column);
  }

 private:
  static constexpr float SHARE = MERGE == Merge::mean ? 0.5f : 1;

  INLINE float y(int direction, int unit) const {
    return widen(args.y[row * Y_PITCH + direction * PITCH + unit]);
  }

  INLINE float after_dropout(float value, int column) const {
    return !DROPS ? value : noise::is_hit(noise_row, column, args.threshold) ? 0 : value * args.scale;
  }
};

// A warp takes a row.
KERNEL(link_rows, THREADS, Arguments) {
  constexpr int COLUMNS = BACKWARD ? Y_PITCH : OUTPUT_PITCH;
  const Word stream = DROPS ? noise::stream_of(*args.noise_key, args.layer, 0, noise::DROPOUT) : 0;
  const Index steps = args.lengths ? args.lengths[0] : args.steps;
  const Index thread = block_index() * THREADS + thread_index(), threads = block_count() * THREADS;
  if (!BACKWARD && args.lengths)
    for (Index i = args.offsets[steps] * COLUMNS + thread; i < args.rows * COLUMNS; i += threads)
      args.target[i] = {};
  for (Index i = thread / 32; i < steps * args.sequences; i += threads / 32) {
    const Index time = args.first_step + i / args.sequences, sequence = i % args.sequences;
    const Index row = (args.offsets ? args.offsets[time] : time * args.sequences) + sequence;
    if (args.offsets && row >= args.offsets[time + 1]) continue;
    const Link link = {args, row,
                       noise::of_row(stream, time, args.callers ? args.callers[sequence] : sequence)};
    for (int first = thread_index() % 32; first < COLUMNS; first += 32 * AT_ONCE) {
      float values[AT_ONCE];
      EACH(k, AT_ONCE) {
        const int column = at_most(COLUMNS - 1, first + 32 * k);
        values[k] = BACKWARD ? link.dy(column / PITCH, column % PITCH) : link.output(column);
      }
      EACH(k, AT_ONCE)
        if (first + 32 * k < COLUMNS) args.target[row * COLUMNS + first + 32 * k] = narrow(values[k]);
    }
  }
}
