// A tile's rows for some steps, in shared memory. The cell's threads copy them along with their own inputs,
// and the warps that multiply read them after a go that came later than the wait for that copy.
#pragma once

#include "persistent/inputs.cuh"

// Rows of COLUMNS are filled up with zeros to READ, and lie PITCH bytes apart. A copy takes at least a word,
// so in a half type an odd row may come shifted.
template <int COLUMNS, int READ, int PITCH, int STEPS> class RowRing {
  static constexpr int ROW_BYTES = COLUMNS * sizeof(Real);

 public:
  static constexpr bool ALIGNED = ROW_BYTES % 4 == 0;

  INLINE void fetch(const Coords& coords, const Iteration& iteration, int count,
                    const Real* rows /* (N, pitch) */, int pitch) {
    constexpr int BYTES = ALIGNED && COLUMNS ? at_most(16, ROW_BYTES & -ROW_BYTES) : 16;
    constexpr int PARTS = READ * sizeof(Real) / BYTES + !ALIGNED;
    static_assert(BYTES * PARTS <= PITCH);
    const auto [first_row, size] = coords.rows(iteration, count);
    const int first = iteration.tile * TILE_SEQUENCES, slot = Word(count) % STEPS;
    EACH(round, ceil_div(TILE_SEQUENCES * PARTS, CELL_THREADS)) {
      const int item = round * CELL_THREADS + coords.thread, line = item / PARTS, at = item % PARTS * BYTES;
      if (line >= TILE_SEQUENCES) break;
      const bool exists = first + line < size;
      const char* const row = (const char*)row_of(rows, first_row + first + line, pitch);
      if constexpr (ALIGNED) {
        copy_async<BYTES>(&lines[slot][line][at], row + at, exists && at < ROW_BYTES);
      } else {
        const int shift = Index(row) & 15, left = exists ? shift + ROW_BYTES - at : 0;
        const char* const source = row - shift + at;
        const bool at_end = left > 0 && source + 16 > (const char*)row_of(rows, coords.all_rows, pitch);
        start_partial_copy<16>(&lines[slot][line][at], source, at_most(16, at_least(0, left)), at_end);
        if (!at) shifts[slot][line] = shift;
      }
    }
  }

  INLINE const char* line(int count, int number) const {
    const int slot = Word(count) % STEPS;
    return lines[slot][number] + (ALIGNED ? 0 : shifts[slot][number]);
  }

 private:
  alignas(16) char lines[STEPS][TILE_SEQUENCES][PITCH];
  int shifts[STEPS][TILE_SEQUENCES];
};
