// Which units and sequences a thread works on, and in which order.
#pragma once

#include "persistent/tiling.cuh"

// A tile of `length` steps takes length + 1 iterations. An iteration takes the accumulators that the one
// before it asked for, and sends the operand for the next.
struct Iteration {
  int tile, count, length;
  INLINE bool first() const { return count == 0; }
  INLINE bool last() const { return count == length; }
  INLINE bool exists() const { return count <= length; }
  INLINE Iteration later(int iterations) const { return {tile, count + iterations, length}; }
};

struct Row {
  int number;  // -1 if the sequence has no such step
  int stride;  // about how many rows on its next step lies
};

// Where the rows of one step lie.
struct Rows {
  int first, count;
};

// A thread's coordinates. Its block has a rank within its group.
struct Coords {
  const Arguments& args;
  const bool runs_mma = true, has_cell = true;
  const int thread = thread_index() - (has_cell ? 0 : 32 * CELL_WARPS);  // among those with its role
  const int lane = thread % 32, warp = thread / 32;
  const int rank = block_index() % GROUP_BLOCKS;
  const int group = block_index() / GROUP_BLOCKS % int(args.groups);
  const int chain = block_index() / GROUP_BLOCKS / int(args.groups) + int(args.first_chain);
  const int direction = WAVEFRONT ? 0 : args.entry_of(chain);
  const int layer = int(args.layer) + WAVEFRONT * chain;
  const bool from_the_end = (direction || args.reversed) != BACKWARD;
  const int done = args.steps_done(chain), all_rows = args.batch.first_row(args.batch.steps);

  const int tile_sequence = thread / ROW_LANES, row_lane = thread % ROW_LANES;
  const int own_unit = row_lane * WIDTH, unit = unit_of(rank, own_unit);
  const bool owner =
      (OWNERS == CELL_TEAM || thread < OWNERS) && (ROW_LANES * WIDTH == UNITS || own_unit < UNITS);
  const bool has_units = owner && (GROUP_BLOCKS * UNITS == PITCH || unit < PITCH);

  INLINE bool runs_cell() const { return has_cell && (CELL_THREADS == CELL_TEAM || thread < CELL_THREADS); }
  // Whether an owner has some of the block's first units.
  INLINE bool is_among(int units) const { return units == UNITS || (units && own_unit < units); }
  INLINE bool is_real(int u, int width) const { return owner && unit + u < width; }
  INLINE int sequence(const Iteration& iteration) const {
    return iteration.tile * TILE_SEQUENCES + tile_sequence;
  }
  INLINE int tile_number(int tile) const { return chain * tile_count(args) + tile; }
  INLINE Index group_number() const { return chain * args.groups + group; }
  INLINE bool resumes() const { return done > 0; }
  INLINE bool finishes() const { return !WAVEFRONT || done + args.chunk_steps >= args.batch.steps; }

  INLINE Iteration iteration_of(int tile, int count) const {
    if constexpr (WAVEFRONT) return {tile, count, at_most(args.chunk_steps, args.batch.steps - done)};
    return {tile, count, args.batch.length(tile * TILE_SEQUENCES)};
  }

  // Tiles take turns, so that one's exchange is under way while the others compute.
  INLINE Iteration after(const Iteration& iteration) const {
    if constexpr (!INTERLEAVED) return iteration.later(1);
    const int tile = iteration.tile + int(args.groups);
    if (tile < tile_count(args)) {
      const Iteration shorter = iteration_of(tile, iteration.count);
      if (shorter.exists()) return shorter;
    }
    return iteration_of(group, iteration.count + 1);
  }

  // The time of the step that this pass takes as its `count`th in the iteration's tile.
  INLINE int time(const Iteration& iteration, int count) const {
    return from_the_end ? (WAVEFRONT ? int(args.batch.steps) - done : iteration.length) - 1 - count
                        : done + count;
  }

  // Of that step. There are none if the tile has no such step.
  INLINE Rows rows(const Iteration& iteration, int count) const {
    const bool within = Word(count) < Word(iteration.length);
    int size = int(args.batch.sequences), first_row = time(iteration, count) * size;
    if (!WAVEFRONT && args.batch.offsets && within) {
      const int* const offsets = args.batch.offsets + time(iteration, count);
      first_row = offsets[0], size = offsets[1] - first_row;
    }
    return {first_row, within ? size : 0};
  }

  // The thread's own among them.
  INLINE Row row(const Iteration& iteration, int count) const {
    const auto [first, size] = rows(iteration, count);
    return {has_units && sequence(iteration) < size ? first + sequence(iteration) : -1,
            from_the_end ? -size : size};
  }

  // A row that this launch may point to.
  INLINE int any_row() const { return WAVEFRONT ? time({}, 0) * int(args.batch.sequences) : 0; }
};
