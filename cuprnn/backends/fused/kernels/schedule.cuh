// Which units and sequences a thread works on, and in which order.
#pragma once

#include "tiling.cuh"

// A tile of `length` steps is visited length + 1 times. A visit takes the sums that the one before
// it asked for, and sends the operand for the next.
struct Visit {
  int tile, count, length;
  INLINE bool first() const { return count == 0; }
  INLINE bool last() const { return count == length; }
  INLINE bool exists() const { return count <= length; }
  INLINE Visit later(int visits) const { return {tile, count + visits, length}; }
};

struct Row {
  int number;  // -1 if the sequence has no such step
  int stride;  // about how many rows on its next step lies
};

struct Seat {
  const Arguments& args;
  const bool multiplies = true, has_cell = true;
  const int thread = thread_index() - (has_cell ? 0 : 32 * CELL_WARPS);  // among those with its role
  const int lane = thread % 32, warp = thread / 32;
  const int warp_m = warp % WARPS_M, warp_k = warp / WARPS_M;
  const int member = block_index() % MEMBERS;
  const int group = block_index() / MEMBERS % int(args.groups);
  const int strand = block_index() / MEMBERS / int(args.groups) + int(args.first_strand);
  const int direction = STACKED ? 0 : strand;
  const bool from_the_end = (direction || args.reversed) != BACKWARD;
  const int done = args.steps_done(strand);

  const int tile_row = thread / ROW_LANES, row_lane = thread % ROW_LANES;
  const int own_unit = row_lane * WIDTH, unit = member * UNITS + own_unit;
  const bool owner =
      (OWNERS == CELL_TEAM || thread < OWNERS) && (ROW_LANES * WIDTH == UNITS || own_unit < UNITS);
  const bool has_units = owner && (MEMBERS * UNITS == PITCH || unit < PITCH);

  INLINE bool is_real(int u) const { return owner && unit + u < HIDDEN; }
  INLINE int sequence(const Visit& visit) const { return visit.tile * ROWS + tile_row; }
  INLINE int tile_number(int tile) const { return strand * tile_count(args) + tile; }
  INLINE Index group_number() const { return strand * args.groups + group; }
  INLINE bool resumes() const { return done > 0; }
  INLINE bool finishes() const { return !STACKED || done + args.span >= args.steps; }

  INLINE Visit visit_to(int tile, int count) const {
    if constexpr (STACKED) return {tile, count, at_most(args.span, args.steps - done)};
    return {tile, count, int(args.lengths ? args.lengths[tile * ROWS] : args.steps)};
  }

  // Tiles take turns, so that one's exchange is under way while the others compute.
  INLINE Visit after(const Visit& visit) const {
    if constexpr (!INTERLEAVED) return visit.later(1);
    const int tile = visit.tile + int(args.groups);
    if (tile < tile_count(args)) {
      const Visit shorter = visit_to(tile, visit.count);
      if (shorter.exists()) return shorter;
    }
    return visit_to(group, visit.count + 1);
  }

  // The time of the step that this pass takes as its `count`th in the visit's tile.
  INLINE int time(const Visit& visit, int count) const {
    return from_the_end ? (STACKED ? int(args.steps) - done : visit.length) - 1 - count : done + count;
  }

  // The thread's row in that step.
  INLINE Row row(const Visit& visit, int count) const {
    const bool within = Word(count) < Word(visit.length);
    int size = int(args.sequences), first_row = time(visit, count) * size;
    if (!STACKED && args.offsets && within) {
      const Index* const offsets = args.offsets + time(visit, count);
      first_row = int(offsets[0]), size = int(offsets[1]) - first_row;
    }
    const bool exists = within && has_units && sequence(visit) < size;
    return {exists ? first_row + sequence(visit) : -1, from_the_end ? -size : size};
  }

  // A row that this launch may point to.
  INLINE int any_row() const { return STACKED ? time({}, 0) * int(args.sequences) : 0; }
};
