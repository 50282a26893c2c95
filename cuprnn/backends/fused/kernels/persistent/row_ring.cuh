// A tile's rows for some steps, in shared memory. The cell's threads copy them along with their own inputs,
// and the warps that multiply read them after a go that came later than the wait for that copy.
#pragma once

#include "schedule.cuh"

// Rows of COLUMNS are filled up with zeros to READ, and lie PITCH bytes apart. A row that does not start at
// a multiple of 16 bytes is copied from the one before, and so lies shifted.
template <int COLUMNS, int READ, int PITCH, int STEPS> class RowRing {
 public:
  static constexpr bool ALIGNED = COLUMNS * sizeof(Real) % 16 == 0;

  INLINE void fetch(const Coords& coords, const Visit& visit, int count, const Real* rows /* (N, pitch) */,
                    int pitch) {
    constexpr int PARTS = READ * sizeof(Real) / 16 + !ALIGNED;
    static_assert(16 * PARTS <= PITCH);
    const auto [first_row, size] = coords.rows(visit, count);
    const int first = visit.tile * TILE_SEQUENCES, slot = Word(count) % STEPS;
    EACH(round, ceil_div(TILE_SEQUENCES * PARTS, CELL_THREADS)) {
      const int item = round * CELL_THREADS + coords.thread, line = item / PARTS, at = item % PARTS * 16;
      if (line >= TILE_SEQUENCES) break;
      const bool exists = first + line < size;
      const char* const row = (const char*)row_of(rows, exists ? first_row + first + line : 0, pitch);
      const int shift = ALIGNED ? 0 : Index(row) & 15, left = shift + COLUMNS * int(sizeof(Real)) - at;
      copy_some_async<16>(&lines[slot][line][at], row - shift + at, exists ? at_most(16, at_least(0, left)) : 0);
      if (!ALIGNED && !at) shifts[slot][line] = shift;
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
