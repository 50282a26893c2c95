// Copies matrices between their exact size and one padded to multiples of 8, which cuBLAS and the time loops
// want.
#include "real.cuh"

constexpr int THREADS = 256, PER_THREAD = 8;

struct Arguments {
  Index matrices, source_rows, source_columns, rows, columns;
  Index accumulate;
  const Real* source;    // (matrices, source_rows, source_columns), or null for identity matrices
  Real* target;          // (matrices, rows, columns); zero where the source has nothing
  const bool* keep;      // (source_rows,) or null; a false row counts as nothing
  const Index* lengths;  // (B,) or null; the source ends with the batch that these two describe
  const Index* offsets;  // (lengths[0] + 1,)
};

// A block takes a run of the target's elements. Only where it starts needs 64-bit division.
KERNEL(repitch, THREADS, Arguments) {
  const Index start = Index(block_index()) * THREADS * PER_THREAD,
              size = args.matrices * args.rows * args.columns;
  const Word columns = args.columns, rows = args.rows, first_row = start / columns;
  const Word first_column = start - Index(first_row) * columns;
  const Index source_rows = args.lengths ? args.offsets[args.lengths[0]] : args.source_rows;
  Real values[PER_THREAD];
  EACH(i, PER_THREAD) {
    const Word within = first_column + i * THREADS + thread_index(), column = within % columns;
    const Word overall_row = first_row + within / columns, matrix = overall_row / rows,
               row = overall_row % rows;
    const bool present = matrix < args.matrices && row < source_rows && column < args.source_columns;
    if (!args.source) values[i] = narrow(row == column);
    else if (!present || (args.keep && !args.keep[row])) values[i] = {};
    else values[i] = args.source[(matrix * args.source_rows + row) * args.source_columns + column];
  }
  EACH(i, PER_THREAD) {
    const Index at = start + i * THREADS + thread_index();
    if (at < size)
      args.target[at] = args.accumulate ? narrow(widen(args.target[at]) + widen(values[i])) : values[i];
  }
}
