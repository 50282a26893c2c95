// A GEMM within a step, on some blocks of the grid: (M, G, K) by (G, N, K), with K a multiple of 4.
//
// A tile's factors pass through shared memory in a ring of STAGES chunks of K. If a block always has the same
// columns, and there is room, its part of the matrix is RESIDENT there for the whole loop. The warps lie side by
// side along M, N and K. Any order of K gives the same sum, so a lane reads four neighbours at once.
#pragma once

#include "scan/nests.cuh"

constexpr bool USES_MMA = SET_USES_MMA;

// A warp's sums, laid out as those of an MMA.
template <int DOWN, int ACROSS> struct WarpTile {
  Scalar sums[DOWN][ACROSS][4] = {};

  // Over 16 of K.
  template <int LEFT_PITCH, int RIGHT_PITCH> INLINE void add(const Scalar* left, const Scalar* right) {
    const int r = thread_index() % 32 / 4, q = thread_index() % 4;
    EACH(part, USES_MMA ? 1 : 4) {
      const int k = 4 * (USES_MMA ? q : part);
      Four a[DOWN][2];
      EACH(m, DOWN) EACH(half, 2) a[m][half] = load<Four>(left + (16 * m + 8 * half + r) * LEFT_PITCH + k);
      EACH(n, ACROSS) {
        const Scalar* const column = right + (8 * n + (USES_MMA ? r : 2 * q)) * RIGHT_PITCH + k;
        const Four b[] = {load<Four>(column), load<Four>(column + !USES_MMA * RIGHT_PITCH)};
        EACH(m, DOWN) multiply(sums[m][n], a[m], b);
      }
    }
  }

  template <class Sums> static INLINE void multiply(Sums& sums, const Four* a, const Four* b) {
    if constexpr (USES_MMA) {
      EACH(k, 2) {
        Words<4> rows;
        EACH(i, 4) rows[i] = round_to_tf32(a[i % 2][2 * k + i / 2]);
        mma_tf32(sums, rows, round_to_tf32(b[0][2 * k]), round_to_tf32(b[0][2 * k + 1]));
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

template <class Gemm> struct Product {
  static constexpr int WARP_ROWS = 16 * Gemm::MMAS_DOWN, WARP_COLUMNS = 8 * Gemm::MMAS_ACROSS;
  static constexpr int ROWS = Gemm::WARPS_DOWN * WARP_ROWS, COLUMNS = Gemm::WARPS_ACROSS * WARP_COLUMNS;
  static constexpr int DEPTH = Gemm::DEPTH, GROUPS = Gemm::GROUPS, PARTS = Gemm::WARPS_DEEP;
  static constexpr int CHUNK = Gemm::CHUNK, CHUNKS = ceil_div(DEPTH, CHUNK), STAGES = Gemm::STAGES;
  static constexpr int ACROSS = ceil_div(Gemm::WIDTH, COLUMNS), PANELS = ACROSS * GROUPS;
  static constexpr bool IS_RESIDENT = Gemm::RESIDENT >= 0;
  // The lanes that read together then meet in no bank.
  static constexpr int PITCH = CHUNK + Gemm::PADDING, RIGHT_PITCH = IS_RESIDENT ? CHUNKS * CHUNK + Gemm::PADDING : PITCH;
  static constexpr int STAGE = (ROWS + !IS_RESIDENT * COLUMNS) * PITCH;

  const Io& io;
  const int own;  // this block, among the GEMM's

  INLINE Product(const Io& io, int block, int blocks)
      : io(io), own((block + blocks - Gemm::FIRST_BLOCK % blocks) % blocks) {}

  // LINES lines of LENGTH from column `first`. What lies beyond the matrix becomes zeros.
  template <int LINES, int LENGTH, int TARGET_PITCH>
  static INLINE void copy(Scalar* target, const Scalar* source, int pitch, int lines, int first) {
    constexpr int PIECE = 16 / sizeof(Scalar), PER_LINE = LENGTH / PIECE;
#pragma unroll 4
    for (Word i = thread_index(); i < LINES * PER_LINE; i += THREADS) {
      const int line = i / PER_LINE, k = i % PER_LINE * PIECE;
      const bool exists = line < lines && first + k < DEPTH;
      const Scalar* const from = exists ? source + (line * pitch + first + k) : source;
      Scalar* const to = target + line * TARGET_PITCH + k;
      if constexpr (SET_COPIES_ASYNC) copy_async<16>(to, from, exists);
      else store(to, exists ? load<Words<4>>(from) : Words<4>{});
    }
  }

  template <int LENGTH> INLINE void copy_right(Scalar* target, int panel, int first) const {
    const int first_column = panel % ACROSS * COLUMNS;
    const Scalar* const source = Gemm::right(io, At{}) + (Index(panel / ACROSS) * Gemm::WIDTH + first_column) * DEPTH;
    copy<COLUMNS, LENGTH, RIGHT_PITCH>(target, source, DEPTH, Gemm::WIDTH - first_column, first);
  }

  static INLINE void end_group() {
    if constexpr (SET_COPIES_ASYNC) end_copies();
  }

  template <int LATEST> static INLINE void await() {
    if constexpr (SET_COPIES_ASYNC) wait_for_copies<LATEST>();
    sync_block();
  }

  // Before the loop. BLOCKS is then a multiple of PANELS.
  INLINE void load_resident() const {
    if (!IS_RESIDENT || own >= Gemm::BLOCKS) return;
    copy_right<CHUNKS * CHUNK>(io.chip() + Gemm::RESIDENT, own % PANELS, 0);
    end_group();
    await<0>();
  }

  // `first` is the step's first row, and `count` its rows.
  INLINE void run(const At& first, int count) const {
    const int rows = count * Gemm::height(io), tiles = ceil_div(rows, ROWS) * PANELS;
#pragma unroll 1
    for (int tile = own < Gemm::BLOCKS ? own : tiles; tile < tiles; tile += Gemm::BLOCKS) {
      const int panel = tile % PANELS, first_row = tile / PANELS * ROWS;
      const Index start = Index(first_row) * GROUPS + panel / ACROSS;
      run_tile(Gemm::left(io, first) + start * DEPTH, panel, rows - first_row,
               Gemm::result(io, first) + start * Gemm::WIDTH + panel % ACROSS * COLUMNS);
    }
  }

  INLINE void run_tile(const Scalar* left, int panel, int rows, Scalar* result) const {
    const int warp = thread_index() / 32, part = warp % PARTS;
    const int warps_row = warp / PARTS / Gemm::WARPS_ACROSS * WARP_ROWS;
    const int warps_column = warp / PARTS % Gemm::WARPS_ACROSS * WARP_COLUMNS;
    const auto fetch = [&](int chunk) {
      Scalar* const stage = io.chip() + chunk % STAGES * STAGE;
      if (chunk < CHUNKS) copy<ROWS, CHUNK, PITCH>(stage, left, GROUPS * DEPTH, rows, chunk * CHUNK);
      if (chunk < CHUNKS && !IS_RESIDENT) copy_right<CHUNK>(stage + ROWS * PITCH, panel, chunk * CHUNK);
      end_group();
    };

    // Where the ring holds all of K, every copy starts at once. Otherwise one stage is being read.
    constexpr int AHEAD = STAGES == CHUNKS ? STAGES : STAGES - 1;
    WarpTile<Gemm::MMAS_DOWN, Gemm::MMAS_ACROSS> sums;
    EACH(chunk, AHEAD) fetch(chunk);
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      await<AHEAD - 1>();
      fetch(chunk + AHEAD);
      const Scalar* const stage = io.chip() + chunk % STAGES * STAGE;
      const Scalar* const right = IS_RESIDENT ? io.chip() + Gemm::RESIDENT + chunk * CHUNK : stage + ROWS * PITCH;
      EACH(n, CHUNK / 16 / PARTS) {
        const int k = 16 * (n * PARTS + part);
        sums.template add<PITCH, RIGHT_PITCH>(stage + warps_row * PITCH + k, right + warps_column * RIGHT_PITCH + k);
      }
    }
    sync_block();

    const auto put = [&](int row, int column, Scalar value) {
      if (row < rows && panel % ACROSS * COLUMNS + column < Gemm::WIDTH) result[row * (GROUPS * Gemm::WIDTH) + column] = value;
    };
    if constexpr (PARTS == 1) {
      sums.for_each([&](int row, int column, Scalar sum) { put(warps_row + row, warps_column + column, sum); });
    } else {
      constexpr int SHARES_PITCH = COLUMNS + 8;
      Scalar* const shares = io.chip();
      sums.for_each([&](int row, int column, Scalar sum) {
        shares[(part * ROWS + warps_row + row) * SHARES_PITCH + warps_column + column] = sum;
      });
      sync_block();
      for (int i = thread_index(); i < ROWS * COLUMNS; i += THREADS) {
        Scalar total = 0;
        EACH(other, PARTS) total += shares[(other * ROWS + i / COLUMNS) * SHARES_PITCH + i % COLUMNS];
        put(i / COLUMNS, i % COLUMNS, total);
      }
      sync_block();
    }
  }
};
