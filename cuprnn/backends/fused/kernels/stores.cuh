// Runs the generated stores of one stage. `cuprnn/backends/fused/codegen/stores.py` writes them.
//
// A store is a struct that says how to compute and where to put one element: `value(io, i, j)`, or for a
// GEMM `left` and `right`, and `put(io, i, j, value)`. Its ROWS and COLUMNS are those that it reads.
#pragma once

#include "batch.cuh"
#include "operations.cuh"

enum class Kind { map, row_sum, row_max, column_sum, column_max, matmul };

struct Width {
  int columns;
};

#include "generated.cuh"
// After the generated header, which gives it BUFFERS.
#include "buffers.cuh"

constexpr int THREADS = 256, PER_THREAD = SET_PER_THREAD, SUMMED_COLUMNS = 8;
constexpr int TILE_ROWS = 32, TILE_COLUMNS = 16, TILE_DEPTH = 64;

union StoresShared {
  double shares[THREADS / SUMMED_COLUMNS][SUMMED_COLUMNS];
  struct {
    Scalar left[TILE_ROWS][TILE_DEPTH + 1], right[TILE_DEPTH][TILE_COLUMNS + 1];
  } factors;
};
static_assert(sizeof(StoresShared) <= SET_SHARED_BYTES);

// A store is cut into tasks for one block each. Each takes over where the one before it left off.
template <class Io> struct StageRunner {
  const Io& io;
  const int stage, block, blocks;
  int first_block = 0;

  template <class Store> INLINE void operator()(Store) {
    if (Store::STAGE != stage) return;
    const Index rows = size<Store::ROWS>(), columns = size<Store::COLUMNS>();
    constexpr Kind KIND = Store::KIND;
    constexpr bool IS_MAX = KIND == Kind::row_max || KIND == Kind::column_max;
    if constexpr (KIND == Kind::map)
      for_tasks(rows * columns, THREADS * PER_THREAD, [&](Index first) { map<Store>(first, rows, columns); });
    else if constexpr (KIND == Kind::row_sum || KIND == Kind::row_max)
      for_tasks(rows, THREADS / 32, [&](Index first) { reduce_rows<Store, IS_MAX>(first, rows, columns); });
    else if constexpr (KIND == Kind::matmul)
      for_tasks((rows + TILE_ROWS - 1) / TILE_ROWS * ceil_div(columns, TILE_COLUMNS), 1,
                [&](Index tile) { multiply<Store>(tile, rows, columns); });
    else
      for_tasks(columns, SUMMED_COLUMNS,
                [&](Index first) { reduce_columns<Store, IS_MAX>(first, rows, columns); });
  }

  template <int SIZE> INLINE Index size() const {
    if constexpr (SIZE < 0) return io.size(-1 - SIZE);
    else return SIZE;
  }

  template <class Work> INLINE void for_tasks(Index items, int per_task, Work work) {
    const Word tasks = (items + per_task - 1) / per_task;
#pragma unroll 1
    for (Word task = block - first_block + (block < first_block) * blocks; task < tasks; task += blocks)
      work(Index(task) * per_task);
    first_block = (first_block + tasks) % blocks;
  }

  template <class Store> INLINE void map(Index first, Index rows, Index columns) const {
    const Index first_row = first / columns;
    const Word first_column = first - first_row * columns + thread_index();
    const auto row = [&](int n) { return first_row + (first_column + n * THREADS) / Word(columns); };
    const auto column = [&](int n) { return (first_column + n * THREADS) % Word(columns); };
    Scalar values[PER_THREAD];  // all loads start before the first store
    EACH(n, PER_THREAD) values[n] = row(n) < rows ? Store::value(io, row(n), column(n)) : 0;
    EACH(n, PER_THREAD)
      if (row(n) < rows) Store::put(io, row(n), column(n), values[n]);
  }

  template <bool IS_MAX, class Value> static INLINE Value combined(Value a, Value b) {
    return IS_MAX ? op::maximum(a, b) : a + b;
  }

  // A warp takes a row.
  template <class Store, bool IS_MAX> INLINE void reduce_rows(Index first, Index rows, Index columns) const {
    const Index row = first + thread_index() / 32;
    if (row >= rows) return;
    Scalar total = IS_MAX ? -op::infinity() : 0;
#pragma unroll(PER_THREAD)
    for (int column = thread_index() % 32; column < columns; column += 32)
      total = combined<IS_MAX>(total, Store::value(io, row, column));
    EACH(level, 5) total = combined<IS_MAX>(total, shuffle_xor(total, 1 << level));
    if (thread_index() % 32 == 0) Store::put(io, row, 0, total);
  }

  // A column may have millions of rows, so its sum is in double.
  template <class Store, bool IS_MAX>
  INLINE void reduce_columns(Index first, Index rows, Index columns) const {
    constexpr int LANES = THREADS / SUMMED_COLUMNS;
    auto& shares = shared_memory<StoresShared>().shares;
    const int own = thread_index() % SUMMED_COLUMNS, lane = thread_index() / SUMMED_COLUMNS;
    double total = IS_MAX ? -op::infinity() : 0;
#pragma unroll 1
    for (Index row = lane; row < rows && first + own < columns; row += PER_THREAD * LANES) {
      Scalar values[PER_THREAD];  // all loads start before the first is needed
      EACH(n, PER_THREAD)
        values[n] = Store::value(io, row + n * LANES < rows ? row + n * LANES : row, first + own);
      EACH(n, PER_THREAD)
        if (row + n * LANES < rows) total = combined<IS_MAX, double>(total, values[n]);
    }
    shares[lane][own] = total;
    sync_block();
    if (lane == 0 && first + own < columns) {
#pragma unroll 1
      for (int other = 1; other < LANES; other++) total = combined<IS_MAX>(total, shares[other][own]);
      Store::put(io, 0, first + own, total);
    }
    sync_block();
  }

  // A plain GEMM, for any card and type. The next part of the depth loads while this one is multiplied.
  template <class Store> INLINE void multiply(Word tile, Index rows, Index columns) const {
    constexpr int LEFTS = TILE_ROWS * TILE_DEPTH / THREADS, RIGHTS = TILE_COLUMNS * TILE_DEPTH / THREADS;
    constexpr int OWN_ROWS = TILE_ROWS * TILE_COLUMNS / THREADS, SPACING = THREADS / TILE_DEPTH;
    auto& shared = shared_memory<StoresShared>().factors;
    const int across = ceil_div(columns, TILE_COLUMNS), thread = thread_index();
    const Index first_row = Index(tile / across) * TILE_ROWS, first_column = tile % across * TILE_COLUMNS;
    const int k = thread % TILE_DEPTH, line = thread / TILE_DEPTH;
    Scalar lefts[LEFTS], rights[RIGHTS], totals[OWN_ROWS] = {};
    const auto load_from = [&](int first) {
      const bool within = first + k < Store::DEPTH;
      EACH(n, LEFTS) {
        const Index row = first_row + line + n * SPACING;
        lefts[n] = within && row < rows ? Store::left(io, row, first + k) : 0;
      }
      EACH(n, RIGHTS) {
        const Index column = first_column + line + n * SPACING;
        rights[n] = within && column < columns ? Store::right(io, first + k, column) : 0;
      }
    };
    const int row = thread / TILE_COLUMNS * OWN_ROWS, column = thread % TILE_COLUMNS;
#pragma unroll 1
    for (int first = -TILE_DEPTH; first < Store::DEPTH; first += TILE_DEPTH) {
      if (first >= 0) {
        EACH(n, LEFTS) shared.left[line + n * SPACING][k] = lefts[n];
        EACH(n, RIGHTS) shared.right[k][line + n * SPACING] = rights[n];
        sync_block();
      }
      load_from(first + TILE_DEPTH);
      if (first < 0) continue;
#pragma unroll 8
      for (int inner = 0; inner < at_most(TILE_DEPTH, Store::DEPTH); inner++)
        EACH(n, OWN_ROWS) totals[n] += shared.left[row + n][inner] * shared.right[inner][column];
      sync_block();
    }
    EACH(n, OWN_ROWS)
      if (first_row + row + n < rows && first_column + column < columns)
        Store::put(io, first_row + row + n, first_column + column, totals[n]);
  }
};

template <class Io> INLINE void run_stage(const Io& io, int stage, int block, int blocks) {
  for_stores(StageRunner<Io>{io, stage, block, blocks});
}
