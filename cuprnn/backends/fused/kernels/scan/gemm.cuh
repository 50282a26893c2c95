// A GEMM within a step, on some blocks of the grid: (M, G, K) by (G, N, K), with K a multiple of 4.
//
// A step's GEMM is too short to fill a pipeline, so each warp loads its factors straight into registers. The warps
// of a block lie side by side along M, N and K. Any order of K gives the same sum, so a lane loads four neighbours.
#pragma once

#include "scan/nests.cuh"

using Four = Vector<Scalar, 4>;

// A warp's sums, laid out as those of an MMA.
template <class Gemm> struct WarpTile {
  static constexpr int DOWN = Gemm::MMAS_DOWN, ACROSS = Gemm::MMAS_ACROSS, DEPTH = Gemm::DEPTH;
  static constexpr bool USES_MMA = SET_USES_MMA;
  static constexpr int STRIDE = USES_MMA ? 16 : 4, COLUMNS = USES_MMA ? ACROSS : 2 * ACROSS;
  Scalar sums[DOWN][ACROSS][4] = {};

  // `part` is the warp's place along K. Rows and columns beyond the matrices repeat the last.
  INLINE void multiply(const Scalar* left, const Scalar* right, int first_row, int rows, int first_column, int part) {
    const int r = thread_index() % 32 / 4, q = thread_index() % 4;
    const Scalar *lefts[2 * DOWN], *rights[COLUMNS];
    EACH(n, 2 * DOWN) lefts[n] = left + Index(below(rows, first_row + 8 * n + r)) * (Gemm::GROUPS * DEPTH);
    EACH(n, COLUMNS) {
      const int column = first_column + (USES_MMA ? 8 * n + r : n / 2 * 8 + 2 * q + n % 2);
      rights[n] = right + Index(below(Gemm::WIDTH, column)) * DEPTH;
    }
    constexpr int AT_ONCE = Gemm::UNROLLED * STRIDE, ROUND = Gemm::WARPS_DEEP * AT_ONCE;
#pragma unroll 1
    for (int first = part * AT_ONCE; first < DEPTH; first += ROUND) {
      Four a[Gemm::UNROLLED][2 * DOWN], b[Gemm::UNROLLED][COLUMNS];
      EACH(u, Gemm::UNROLLED) {
        const int k = first + u * STRIDE + USES_MMA * 4 * q;
        const bool exists = DEPTH % AT_ONCE == 0 || k < DEPTH;
        EACH(n, COLUMNS) b[u][n] = exists ? load<Four>(rights[n] + k) : Four{};
        EACH(n, 2 * DOWN) a[u][n] = exists ? load<Four>(lefts[n] + k) : Four{};
      }
      EACH(u, Gemm::UNROLLED) EACH(m, DOWN) EACH(n, ACROSS) add(sums[m][n], &a[u][2 * m], &b[u][n * COLUMNS / ACROSS]);
    }
  }

  template <class Sums> static INLINE void add(Sums& sums, const Four* a, const Four* b) {
    if constexpr (USES_MMA) {
      const auto word = round_to_tf32;
      EACH(k, 2) {
        const Words<4> rows = {word(a[0][2 * k]), word(a[1][2 * k]), word(a[0][2 * k + 1]), word(a[1][2 * k + 1])};
        mma_tf32(sums, rows, word(b[0][2 * k]), word(b[0][2 * k + 1]));
      }
    } else {
      EACH(k, 4) EACH(i, 4) sums[i] += a[i / 2][k] * b[i % 2][k];
    }
  }

  // Calls `use(row, column, sum)`, counting from the tile's corner.
  template <class Use> INLINE void for_each(Use use) const {
    const int r = thread_index() % 32 / 4, q = thread_index() % 4;
    EACH(m, DOWN) EACH(n, ACROSS) EACH(i, 4) use(16 * m + 8 * (i / 2) + r, 8 * n + 2 * q + i % 2, sums[m][n][i]);
  }
};

// `first` is the step's first row, and `count` its rows.
template <class Gemm> INLINE void run_gemm(const Io& io, const At& first, int count, int block, int blocks) {
  constexpr int WARP_ROWS = 16 * Gemm::MMAS_DOWN, WARP_COLUMNS = 8 * Gemm::MMAS_ACROSS, PARTS = Gemm::WARPS_DEEP;
  constexpr int ROWS = Gemm::WARPS_DOWN * WARP_ROWS, COLUMNS = Gemm::WARPS_ACROSS * WARP_COLUMNS, PITCH = COLUMNS + 8;
  constexpr int ACROSS = ceil_div(Gemm::WIDTH, COLUMNS), GROUPS = Gemm::GROUPS;
  const int rows = count * Gemm::height(io), warp = thread_index() / 32, part = warp % PARTS;
  const int warps_row = warp / PARTS / Gemm::WARPS_ACROSS * WARP_ROWS;
  const int warps_column = warp / PARTS % Gemm::WARPS_ACROSS * WARP_COLUMNS;
  const int own = (block + blocks - Gemm::FIRST_BLOCK % blocks) % blocks, tiles = ceil_div(rows, ROWS) * ACROSS * GROUPS;
#pragma unroll 1
  for (int tile = own < Gemm::BLOCKS ? own : tiles; tile < tiles; tile += Gemm::BLOCKS) {
    const int group = tile / ACROSS % GROUPS, first_row = tile / ACROSS / GROUPS * ROWS;
    const int first_column = tile % ACROSS * COLUMNS;
    WarpTile<Gemm> sums;
    sums.multiply(Gemm::left(io, first) + group * Gemm::DEPTH,
                  Gemm::right(io, first) + Index(group) * Gemm::WIDTH * Gemm::DEPTH, first_row + warps_row, rows,
                  first_column + warps_column, part);
    const auto put = [&](int row, int column, Scalar value) {
      if (first_row + row < rows && first_column + column < Gemm::WIDTH)
        Gemm::result(io, first)[(Index(first_row + row) * GROUPS + group) * Gemm::WIDTH + first_column + column] = value;
    };
    if constexpr (PARTS == 1) {
      sums.for_each([&](int row, int column, Scalar sum) { put(warps_row + row, warps_column + column, sum); });
    } else {
      Scalar* const shares = io.chip();
      sums.for_each([&](int row, int column, Scalar sum) {
        shares[(part * ROWS + warps_row + row) * PITCH + warps_column + column] = sum;
      });
      sync_block();
      for (int i = thread_index(); i < ROWS * COLUMNS; i += THREADS) {
        Scalar total = 0;
        EACH(other, PARTS) total += shares[(other * ROWS + i / COLUMNS) * PITCH + i % COLUMNS];
        put(i / COLUMNS, i % COLUMNS, total);
      }
      sync_block();
    }
  }
}
