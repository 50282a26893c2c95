// The gradient of a table whose rows were taken by index: each of its rows adds up the values that name it.
//
// A warp takes a row of the table, and looks through the indices in order, so that every run gives the same bits.
#include "real.cuh"

constexpr int THREADS = 256;

struct Arguments {
  const Scalar* indices;  // (count,)
  const Scalar* values;   // (count, width)
  Scalar* table;          // (rows, width)
  Index count, rows, width;
};

KERNEL(scatter, THREADS, Arguments) {
  const Index row = (Index(block_index()) * THREADS + thread_index()) / 32;
  if (row >= args.rows) return;
  const int lane = thread_index() % 32;
  Scalar* const sums = args.table + row * args.width;
  const auto names_row = [&](Index at) { return at < args.count && clamped(args.indices[at], args.rows) == row; };
  for (Index column = lane; column < args.width; column += 32) sums[column] = 0;
  for (Index first = 0; first < args.count; first += 32) {
    if (!any_in_warp(names_row(first + lane))) continue;
    for (Index at = first; at < first + 32; at++)
      for (Index column = names_row(at) ? lane : args.width; column < args.width; column += 32)
        sums[column] += args.values[at * args.width + column];
  }
}
