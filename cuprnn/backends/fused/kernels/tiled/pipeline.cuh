// The GEMM: two warps have the copy engine fill a ring of stages, and the teams multiply what is in them.
#pragma once

#include "tiled/tiles.cuh"

constexpr int STAGES = SET_STAGES;

using Sums = float[STACK][COLUMNS / 2];

struct Shared {
  struct {
    char left[ROWS * LINE], right[COLUMNS * LINE];
  } stages[STAGES];
  alignas(16) float vectors[TEAMS * TEAM_WARPS][at_least(4, VECTORS* UNITS)];
  CopyBarrier full[STAGES], empty[STAGES], turns[TEAMS];

  INLINE void init() {
    EACH(stage, STAGES) full[stage].init(2), empty[stage].init(CLUSTER * TEAM_WARPS);
    EACH(team, TEAMS) turns[team].init(TEAM_WARPS);
  }
};
static_assert(sizeof(Shared) + 1024 <= SET_SHARED_BYTES);

// A place in the ring.
struct Cursor {
  int stage = 0, phase = 0;

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  INLINE void skip_tile() {
    stage += CHUNKS % STAGES, phase ^= CHUNKS / STAGES % 2;
    if (stage >= STAGES) stage -= STAGES, phase ^= 1;
  }
};

// Calls `copy(chunk, stage, barrier)` for each chunk of a range, once all of the cluster have left its stage.
template <class Copy> INLINE void fill(Shared& shared, Cursor& at, int chunks, int bytes, Copy copy) {
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; chunk++, at.advance()) {
    shared.empty[at.stage].wait(at.phase ^ 1);
    shared.full[at.stage].expect(bytes);
    copy(chunk, shared.stages[at.stage], shared.full[at.stage]);
  }
}

// The matrix waits for no step, so it has a thread of its own that runs ahead. One that is too large for L2
// would push itself out, so only some of its chunks stay there, evenly spread.
INLINE void fetch_matrix(const Arguments& args, Shared& shared) {
  constexpr int BYTES = COLUMNS * LINE, SHARE = BYTES / DOWN;
  const int rank = block_index() % CLUSTER, own = rank / ACROSS * SHARE;
  int peers = 0;
  EACH(down, DOWN) peers |= 1 << down * ACROSS + rank % ACROSS;
  Cursor at;
  for (Iteration iteration{args}; iteration.advance();) {
    if (!iteration.count) continue;
    const char* const first =
        args.matrix + Index(iteration.direction * COLUMN_TILES + iteration.column) * CHUNKS * BYTES + own;
    fill(shared, at, CHUNKS, BYTES, [&](int chunk, auto& stage, CopyBarrier& barrier) {
      const Index policy = cache_policy(chunk * int(args.cached) % 16 < args.cached);
      copy_bulk<(DOWN > 1)>(stage.right + own, first + chunk * BYTES, SHARE, barrier, peers, policy);
    });
  }
}

// x comes first, so its MMAs hide the wait for the operand.
INLINE void fetch_rows(const Arguments& args, Shared& shared) {
  constexpr int BYTES = ROWS * LINE, SHARE = BYTES / ACROSS;
  const int rank = block_index() % CLUSTER, own = rank % ACROSS * SHARE;
  const int peers = (1 << ACROSS) - 1 << rank / ACROSS * ACROSS;
  if constexpr (INPUTS > 0 || ON_TAPE)
    EACH(direction, DIRECTIONS) args.maps[direction].acquire();
  Cursor at;
  for (Iteration iteration{args}; iteration.advance();) {
    if (!iteration.count) continue;
    const TensorMap& map = args.maps[iteration.direction];
    const int row = iteration.rows(false).first + iteration.row_tile * ROWS + own / LINE;
    fill(shared, at, X_CHUNKS, BYTES, [&](int chunk, auto& stage, CopyBarrier& barrier) {
      map.copy<(ACROSS > 1)>(stage.left + own, row, 0, chunk * CHUNK, barrier, peers);
    });
    const char* const first = iteration.operand(iteration.count - 1) + own;
    await_count(iteration.counter(), Word(iteration.count) * (COLUMN_TILES * TEAM_WARPS)), publish_global();
    fill(shared, at, OPERAND_CHUNKS, BYTES, [&](int chunk, auto& stage, CopyBarrier& barrier) {
      const int slot = operand_slot(chunk * CHUNK / BLOCK_DEPTH), column = chunk * CHUNK % BLOCK_DEPTH;
      if constexpr (ON_TAPE) map.copy<(ACROSS > 1)>(stage.left + own, row, slot, column, barrier, peers);
      else copy_bulk<(ACROSS > 1)>(stage.left + own, first + chunk * BYTES, SHARE, barrier, peers);
    });
  }
}

// A warp's side of the ring.
struct Multiplier {
  Shared& shared;
  const int team, warp;  // within the team
  Cursor at;
  int turn_phase = !team, held;

  // Without turns, a team would take an earlier lap of the ring for its own.
  INLINE void await_turn() {
    if constexpr (TEAMS > 1) shared.turns[team].wait_in_block(turn_phase), turn_phase ^= 1;
  }

  INLINE void pass_turn() {
    if (TEAMS > 1 && thread_index() % 32 == 0) shared.turns[(team + 1) % TEAMS].arrive();
  }

  template <Part PART, int FIRST, int COUNT>
  static INLINE void start(float* sums, Word left, Word right, bool adds) {
    if constexpr (COUNT > 0)
      start_mma<COUNT * UNITS, PART>(sums + FIRST * UNITS / 2, left, right + FIRST * UNITS * LINE / 16, adds);
  }

  // Leaves the last chunk's MMAs under way. Where every block takes both, x need not be told apart.
  template <bool OF_X = false> INLINE void multiply(Sums& sums, int first, int end) {
#pragma unroll 1
    for (int chunk = first; chunk < end; chunk++) {
      const Word stage = factor_at(shared.stages[0].left) + at.stage * sizeof(shared.stages[0]) / 16;
      const Word left = stage + warp / 4 * (STACK * 64 * LINE / 16), right = stage + ROWS * LINE / 16;
      CLUSTER > 1 ? shared.full[at.stage].wait(at.phase) : shared.full[at.stage].wait_in_block(at.phase);
      begin_mmas();
      EACH(k, LINE / 32)
        EACH(m, STACK) {
          const Word a = left + m * 64 * LINE / 16 + 2 * k, b = right + 2 * k;
          start<BOTH, X_ALONE_BLOCKS, BOTH_BLOCKS>(sums[m], a, b, k || chunk);
          if constexpr (OF_X) start<X_ALONE, 0, X_ALONE_BLOCKS>(sums[m], a, b, k || chunk);
          else
            start<OPERAND_ALONE, BLOCKS - OPERAND_ALONE_BLOCKS, OPERAND_ALONE_BLOCKS>(sums[m], a, b,
                                                                                      k || chunk > X_CHUNKS);
        }
      end_mmas();
      wait_for_mmas<1>();
      if (chunk) release();
      held = at.stage, at.advance();
    }
  }

  INLINE void finish(Sums& sums) {
    wait_for_mmas<0>();
    release();
    EACH(m, STACK)
      EACH(i, COLUMNS / 2) settle(sums[m][i]);
  }

  INLINE void release() {
    const int lane = thread_index() % 32;
    if (lane < CLUSTER) CLUSTER > 1 ? shared.empty[held].arrive_at(lane) : shared.empty[held].arrive();
  }
};
