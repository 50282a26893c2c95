// A GEMM within a step, on some blocks of the grid: (M, G, K) by (G, N, K), with K a multiple of 4.
//
// A tile's factors pass through shared memory in a ring of STAGES chunks of K. If a block always has the same
// columns, and there is room, its part of the matrix is RESIDENT there for the whole loop. The warps lie side by
// side along M, N and K. A line's pitch is 4 more than its length, so that eight lines meet in no bank.
#pragma once

#include "scan/nests.cuh"

constexpr bool USES_MMA = SET_USES_MMA, COPIES_ASYNC = SET_COPIES_ASYNC;

// A warp's sums, laid out as those of an MMA.
template <int DOWN, int ACROSS, int LEFT_PITCH, int RIGHT_PITCH, bool IS_ROUNDED> struct WarpTile {
  Scalar sums[DOWN][ACROSS][4] = {};

  static INLINE Words<4> rounded(Words<4> words) {
    EACH(i, 4) words[i] = round_to_tf32(float_of(words[i]));
    return words;
  }

  // Where a lane starts to read, from the tile's corner.
  static INLINE int in_left(Word lane) { return USES_MMA ? lane % 16 * LEFT_PITCH + lane / 16 * 4 : lane / 4 * LEFT_PITCH; }
  static INLINE int in_right(Word lane) { return USES_MMA ? lane % 8 * RIGHT_PITCH + lane / 8 * 4 : lane % 4 * 2 * RIGHT_PITCH; }

  // Over 16 of K.
  INLINE void add(const Scalar* left, const Scalar* right) {
    if constexpr (USES_MMA) {
      Words<4> b[ACROSS];
      EACH(n, ACROSS) {
        b[n] = load_matrices<4, false>(right + 8 * n * RIGHT_PITCH);
        if (!IS_ROUNDED) b[n] = rounded(b[n]);
      }
      EACH(k, 2) EACH(m, DOWN) {
        const Words<4> a = rounded(load_matrices<4, false>(left + 16 * m * LEFT_PITCH + 8 * k));
        EACH(n, ACROSS) mma_tf32(sums[m][n], a, b[n][2 * k], b[n][2 * k + 1]);
      }
    } else {
      EACH(part, 4) EACH(m, DOWN) EACH(n, ACROSS) EACH(i, 4) {
        const Four a = load<Four>(left + (16 * m + 8 * (i / 2)) * LEFT_PITCH + 4 * part);
        const Four b = load<Four>(right + (8 * n + i % 2) * RIGHT_PITCH + 4 * part);
        EACH(k, 4) sums[m][n][i] += a[k] * b[k];
      }
    }
  }

  template <int PITCH> INLINE void write(Scalar* corner, Word lane) const {
    corner += int(lane / 4 * PITCH + lane % 4 * 2);
    EACH(m, DOWN) EACH(n, ACROSS) EACH(half, 2)
      put_at(corner + (16 * m + 8 * half) * PITCH + 8 * n, sums[m][n][2 * half], sums[m][n][2 * half + 1]);
  }
};

template <class Gemm> struct Product {
  static constexpr int WARP_ROWS = 16 * Gemm::MMAS_DOWN, WARP_COLUMNS = 8 * Gemm::MMAS_ACROSS;
  static constexpr int ROWS = Gemm::WARPS_DOWN * WARP_ROWS, COLUMNS = Gemm::WARPS_ACROSS * WARP_COLUMNS;
  static constexpr int DEPTH = Gemm::DEPTH, WIDTH = Gemm::WIDTH, GROUPS = Gemm::GROUPS, PARTS = Gemm::WARPS_DEEP;
  static constexpr int CHUNK = Gemm::CHUNK, CHUNKS = ceil_div(DEPTH, CHUNK), STAGES = Gemm::STAGES;
  static constexpr int ACROSS = ceil_div(WIDTH, COLUMNS), PANELS = ACROSS * GROUPS;
  static constexpr bool IS_RESIDENT = Gemm::RESIDENT >= 0;
  static constexpr int PITCH = CHUNK + 4, RIGHT_PITCH = IS_RESIDENT ? CHUNKS * CHUNK + 4 : PITCH;
  static constexpr int STAGE = (ROWS + !IS_RESIDENT * COLUMNS) * PITCH, SHARES_PITCH = COLUMNS + 8;

  const Io& io;
  const Word own;  // this block, among the GEMM's

  INLINE Product(const Io& io, Word block, Word blocks)
      : io(io), own((block + blocks - Gemm::FIRST_BLOCK % blocks) % blocks) {}

  // A chunk of LINES lines, from column `first`. What lies beyond the matrix becomes zeros.
  template <int LINES, int PITCH_THERE, int PITCH_HERE>
  static INLINE void copy(Scalar* target, const Scalar* source, int lines, int first) {
    constexpr int PIECE = 16 / sizeof(Scalar), PER_LINE = CHUNK / PIECE, AT_ONCE = THREADS / PER_LINE;
    const int line = Word(thread_index()) / PER_LINE, k = Word(thread_index()) % PER_LINE * PIECE;
    if (LINES < AT_ONCE && line >= LINES) return;
    source += line * PITCH_THERE + first + k, target += line * PITCH_HERE + k;
    EACH(round, ceil_div(LINES, AT_ONCE)) {
      const bool exists = line < lines - round * AT_ONCE && (DEPTH % CHUNK == 0 || first + k < DEPTH);
      const Scalar* const from = source + Index(round) * AT_ONCE * PITCH_THERE;
      if constexpr (COPIES_ASYNC) copy_async<16>(target + round * AT_ONCE * PITCH_HERE, from, exists);
      else store(target + round * AT_ONCE * PITCH_HERE, exists ? load<Words<4>>(from) : Words<4>{});
    }
  }

  INLINE void copy_right(Scalar* target, Word panel, int first) const {
    const int first_column = panel % ACROSS * COLUMNS;
    const Scalar* const source = Gemm::right(io, At{}) + Index(panel / ACROSS * WIDTH + first_column) * DEPTH;
    copy<COLUMNS, DEPTH, RIGHT_PITCH>(target, source, WIDTH % COLUMNS ? WIDTH - first_column : COLUMNS, first);
  }

  static INLINE void end_group() {
    if constexpr (COPIES_ASYNC) end_copies();
  }

  template <int LATEST> static INLINE void await() {
    if constexpr (COPIES_ASYNC) wait_for_copies<LATEST>();
    sync_block();
  }

  // Before the loop. BLOCKS is then a multiple of PANELS.
  INLINE void load_resident() const {
    if (!IS_RESIDENT || own >= Gemm::BLOCKS) return;
    Scalar* const matrix = io.chip() + Gemm::RESIDENT;
#pragma unroll 1
    for (int first = 0; first < DEPTH; first += CHUNK) copy_right(matrix + first, own % PANELS, first);
    end_group();
    await<0>();
#pragma unroll 1
    for (int i = thread_index(); USES_MMA && i < COLUMNS * RIGHT_PITCH; i += THREADS)
      matrix[i] = float_of(round_to_tf32(matrix[i]));
  }

  // `first` is the step's first row, and `count` its rows.
  INLINE void run(const At& first, Word count) const {
    const Word rows = count * Gemm::height(io), tiles = (rows + ROWS - 1) / ROWS * PANELS;
#pragma unroll 1
    for (Word tile = own < Gemm::BLOCKS ? own : tiles; tile < tiles; tile += Gemm::BLOCKS) {
      const Word panel = tile % PANELS, first_row = tile / PANELS * ROWS;
      const Index start = first_row * GROUPS + panel / ACROSS;
      Scalar* const result = Gemm::result(io, first) + start * WIDTH + panel % ACROSS * COLUMNS;
      run_tile(Gemm::left(io, first) + start * DEPTH, panel, rows - first_row, result);
    }
  }

  INLINE void run_tile(const Scalar* left, Word panel, int rows, Scalar* result) const {
    using Tile = WarpTile<Gemm::MMAS_DOWN, Gemm::MMAS_ACROSS, PITCH, RIGHT_PITCH, IS_RESIDENT>;
    const Word warp = Word(thread_index()) / 32, lane = Word(thread_index()) % 32;
    const int part = warp % PARTS, row = warp / PARTS / Gemm::WARPS_ACROSS * WARP_ROWS;
    const int column = warp / PARTS % Gemm::WARPS_ACROSS * WARP_COLUMNS;
    const Scalar* const own_left = io.chip() + (row * PITCH + 16 * part + Tile::in_left(lane));
    const Scalar* const own_right = io.chip() + (column * RIGHT_PITCH + 16 * part + Tile::in_right(lane));
    // The blocks start at different places along K, or all would ask L2 for the same lines at once.
    const auto start_of = [&](Word chunk) -> int { return (chunk + (STAGES < CHUNKS) * own) % CHUNKS * CHUNK; };

    // Where the ring holds all of K, every copy starts at once. Otherwise one stage is being read.
    constexpr int AHEAD = STAGES == CHUNKS ? STAGES : STAGES - 1;
    Tile sums;
#pragma unroll(STAGES == CHUNKS ? 2 * CHUNKS : 1)
    for (Word next = 0; next < CHUNKS + AHEAD; next++) {
      if (next >= AHEAD) await<AHEAD - 1>();
      if (next < CHUNKS) {
        Scalar* const stage = io.chip() + int(next % STAGES * STAGE);
        copy<ROWS, GROUPS * DEPTH, PITCH>(stage, left, rows, start_of(next));
        if (!IS_RESIDENT) copy_right(stage + ROWS * PITCH, panel, start_of(next));
      }
      end_group();
      if (next < AHEAD) continue;
      const int stage = (next - AHEAD) % STAGES * STAGE;
      const Scalar* const right = own_right + (IS_RESIDENT ? Gemm::RESIDENT + start_of(next - AHEAD) : stage + ROWS * PITCH);
      EACH(n, CHUNK / 16 / PARTS) sums.add(own_left + stage + 16 * PARTS * n, right + 16 * PARTS * n);
    }
    sync_block();
    sums.template write<SHARES_PITCH>(io.chip() + ((part * ROWS + row) * SHARES_PITCH + column), lane);
    sync_block();
    add_shares(result, rows, WIDTH - panel % ACROSS * COLUMNS);
    sync_block();
  }

  // The warps' sums pass through shared memory, so that whole lines are written.
  INLINE void add_shares(Scalar* result, int rows, int columns) const {
    constexpr int PER_ROW = COLUMNS / 4, AT_ONCE = THREADS / PER_ROW;
    const int row = Word(thread_index()) / PER_ROW, column = Word(thread_index()) % PER_ROW * 4;
    const Scalar* const shares = io.chip() + (row * SHARES_PITCH + column);
    result += row * (GROUPS * WIDTH) + column;
    EACH(round, ceil_div(ROWS, AT_ONCE)) {
      if (row >= at_most(ROWS, rows) - round * AT_ONCE || (WIDTH % COLUMNS && column >= columns)) return;
      Four total = load<Four>(shares + round * AT_ONCE * SHARES_PITCH);
      EACH(other, PARTS - 1) {
        const Four share = load<Four>(shares + ((other + 1) * ROWS + round * AT_ONCE) * SHARES_PITCH);
        EACH(n, 4) total[n] += share[n];
      }
      Scalar* const target = result + Index(round) * AT_ONCE * GROUPS * WIDTH;
      if constexpr (WIDTH % 4 == 0) store(target, total);
      else EACH(n, 4) if (column + n < columns) target[n] = total[n];
    }
  }
};
