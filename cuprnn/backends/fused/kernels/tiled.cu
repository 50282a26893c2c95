// The tiled time loop, for steps that are large GEMMs: one launch runs every step of a pass on wgmma, with
// the cell as the GEMM's epilogue. The matrix streams from L2. It needs sm_90a.
#include "tiled/epilogue.cuh"
#include "tiled/prepare.cuh"

INLINE void run_team(const Arguments& args, Shared& shared, int warp) {
  Multiplier multiplier{shared, warp / TEAM_WARPS, warp % TEAM_WARPS};
  int turn = 0;
  for (Iteration iteration{args}; iteration.advance(); turn = (turn + 1) % TEAMS) {
    if (turn != multiplier.team) {
      if (iteration.count) multiplier.at.skip_tile();
      continue;
    }
    const Share share{args, iteration, multiplier.warp, shared.vectors[warp]};
    share.fetch_vectors();
    if (iteration.count) {
      later_iteration(share, multiplier);
    } else {
      multiplier.await_turn(), multiplier.pass_turn();
      first_iteration(share);
    }
    count_warp(iteration.counter());
    if (iteration.count == iteration.length) store_last_states(share);
  }
}

// No block may leave while another can still signal to it.
INLINE void sync_all() { CLUSTER > 1 ? sync_cluster() : sync_block(); }

KERNEL(time_loop, THREADS, Arguments) {
  Shared& shared = aligned_shared_memory<Shared>();
  const int warp = warp_index(), fetcher = thread_index() - TEAMS * TEAM_THREADS;
  if (thread_index() == 0) shared.init();
  sync_all();
  if (warp >= TEAMS * TEAM_WARPS) {
    trade_registers<SET_LAUNCH_REGISTERS, SET_FETCH_REGISTERS>();
    if (fetcher == 0) fetch_matrix(args, shared);
    if (fetcher == 32) fetch_rows(args, shared);
    sync_warp(), sync_all();
  } else {
    trade_registers<SET_LAUNCH_REGISTERS, SET_TEAM_REGISTERS>();
    run_team(args, shared, warp);
    sync_all();
  }
}
