// Copies matrices between their exact size and one padded to multiples of 8, which cuBLAS and the time loops want.
#include "real.cuh"

constexpr int THREADS = 256;

struct Arguments {
  Index matrices, source_rows, source_columns, rows, columns;
  Index accumulate;
  const Real* source;  // (matrices, source_rows, source_columns), or null for identity matrices
  Real* target;        // (matrices, rows, columns); zero where the source has nothing
};

// A warp takes a row.
KERNEL(repitch, THREADS, Arguments) {
  const Index warps = Index(block_count()) * (THREADS / 32);
  const int columns = int(args.columns);
  for (Index i = Index(block_index()) * (THREADS / 32) + thread_index() / 32; i < args.matrices * args.rows; i += warps) {
    const Index matrix = args.matrices == 1 ? 0 : i / args.rows, row = i - matrix * args.rows;
    const Real* const source = args.source + (matrix * args.source_rows + row) * args.source_columns;
    Real* const target = args.target + i * columns;
    const int present = args.source && row < args.source_rows ? int(args.source_columns) : 0;
    for (int first = thread_index() % 32; first < columns; first += 8 * 32) {
      Real values[8];
      EACH(j, 8) values[j] = first + 32 * j < present ? source[first + 32 * j] : narrow(!args.source && first + 32 * j == row);
      EACH(j, 8) {
        const int column = first + 32 * j;
        if (column < columns) target[column] = args.accumulate ? narrow(widen(target[column]) + widen(values[j])) : values[j];
      }
    }
  }
}
