// The matrices' gradients inside the backward loop: a block sums its gates' gradientsᵀ · [x, operand] over
// its tile and all steps. The MMAs lag two iterations behind, and run while the cell does.
#pragma once

#include "fragments.cuh"
#include "persistent/row_ring.cuh"

// Bytes from line to line, such that the lines of a fragment lie in different banks.
constexpr int line_pitch(int columns) {
  constexpr int UNIT = HALF ? 16 : 32;
  return (ceil_div(columns * sizeof(Real), UNIT) | 1) * UNIT;
}

class WeightSums {
  static constexpr int ROWS = SUMMED_SLOTS * UNITS, ROW_TILES = at_least(1, ceil_div(ROWS, MMA_THREADS / 2));
  static constexpr int GRADIENT_PITCH = line_pitch(ROW_TILES * MMA_THREADS / 2);
  static constexpr int X_TILES = ceil_div(INPUTS, 16), OPERAND_TILES = ceil_div(OPERAND_SLOTS * PITCH, 16);
  static constexpr int X_PITCH = line_pitch(16 * X_TILES + 8);
  static constexpr int OPERAND_PITCH = line_pitch(16 * OPERAND_TILES);
  // With split-K, only the accumulators of the fourth iteration on show that every warp is done with a step.
  static constexpr int LAG = 4;

 public:
  struct Shared {
    alignas(16) char gradients[LAG][TILE_SEQUENCES][GRADIENT_PITCH];
    RowRing<INPUTS, 16 * X_TILES, X_PITCH, STAGES + LAG> x;
    RowRing<OPERAND_SLOTS * PITCH, 16 * OPERAND_TILES, OPERAND_PITCH, STAGES + LAG> operands;
  };

  INLINE WeightSums(const Coords& coords, Shared& shared)
      : coords(coords), shared(shared), chain(coords.args.chain_at(coords.chain)) {
    // A sequence without a step leaves its line as it is, and that meets a row of zeros.
    if (coords.runs_mma)
      for (int i = coords.thread; i < int(sizeof(shared.gradients)) / 16; i += MMA_THREADS)
        store(&shared.gradients[0][0][0] + 16 * i, Words<4>{});
  }

  INLINE void fetch(const Iteration& later) const {
    shared.x.fetch(coords, later, later.count, chain.x, INPUTS);
    shared.operands.fetch(coords, later, later.count, chain.tape + FIRST_OPERAND_SLOT * PITCH, SLOTS * PITCH);
  }

  INLINE void keep(int count, int slot, const Packed& gradient) const {
    char* const line = shared.gradients[Word(count) % LAG][coords.tile_sequence];
    store(line + (slot * UNITS + coords.own_unit) * sizeof(Real), gradient);
  }

  INLINE void add(int count) {
    if (count < 0 || coords.warp * ROW_TILES * 16 >= ROWS) return;
    EACH(part, TILE_SEQUENCES / MMA_DEPTH) add<MMA_DEPTH>(count, part * MMA_DEPTH);
    if constexpr (TILE_SEQUENCES % MMA_DEPTH) add<8>(count, TILE_SEQUENCES - 8);
  }

  INLINE void store_all() const {
    constexpr int COLUMNS = 16 * (X_TILES + OPERAND_TILES);
    float* const first = coords.args.weight_sums + coords.group_number() * (SUMMED_SLOTS * PITCH * COLUMNS);
    EACH(m, ROW_TILES)
      EACH(low, 2) {
        const int row = (coords.warp * ROW_TILES + m) * 16 + 8 * low + coords.lane / 4;
        const int unit = coords.rank * UNITS + row % UNITS;
        if (row >= ROWS || unit >= PITCH) continue;
        float* const own = first + (row / UNITS * PITCH + unit) * COLUMNS + coords.lane % 4 * 2;
        EACH(n, COLUMNS / 8)
          store(own + 8 * n, Vector<float, 2>{sums[m][n][2 * low], sums[m][n][2 * low + 1]});
      }
  }

 private:
  template <int DEPTH> static INLINE Words<4> fragment(const char* first, int pitch) {
    return fragment_at<false, DEPTH>([&](int line, int byte) { return first + line * pitch + byte; });
  }

  template <int DEPTH> INLINE void add(int count, int first) {
    constexpr int TILE_BYTES = 16 * sizeof(Real);
    const char* const own = shared.gradients[Word(count) % LAG][first] + coords.warp * ROW_TILES * TILE_BYTES;
    Words<4> gradients[ROW_TILES];
    EACH(m, ROW_TILES) gradients[m] = fragment<DEPTH>(own + m * TILE_BYTES, GRADIENT_PITCH);
    EACH(n, X_TILES + OPERAND_TILES) {
      Words<4> rows;
      if (n >= X_TILES)
        rows =
            fragment<DEPTH>(shared.operands.line(count, first) + (n - X_TILES) * TILE_BYTES, OPERAND_PITCH);
      else if (shared.x.ALIGNED)
        rows = fragment<DEPTH>(shared.x.line(count, first) + n * TILE_BYTES, X_PITCH);
      else
        rows = fragment_of_elements<DEPTH>([&](int column, int k) {
          return ((const Real*)shared.x.line(count, first + k))[16 * n + column];
        });
      EACH(m, ROW_TILES) mma_pair(sums[m][2 * n], sums[m][2 * n + 1], gradients[m], rows);
    }
  }

  const Coords& coords;
  Shared& shared;
  const Chain chain;
  float sums[ROW_TILES][at_least(1, 2 * (X_TILES + OPERAND_TILES))][4] = {};
};

struct NoWeightSums {
  struct Shared {};
  INLINE NoWeightSums(const Coords&, Shared&) {}
  INLINE void fetch(const Iteration&) const {}
  INLINE void keep(int, int, const Packed&) const {}
  INLINE void add(int) {}
  INLINE void store_all() const {}
};
