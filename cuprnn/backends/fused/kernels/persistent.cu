// The persistent time loop: one launch runs every step of a pass, with the recurrent matrix resident on chip.
#include "persistent/pass.cuh"
#include "persistent/prepare.cuh"

INLINE void loop(const Coords& coords) {
  Context context(coords);
  Pass pass{context};
  Stage* const stages = shared_memory<Context::Shared>().stages;
  const bool runs_cell = coords.runs_cell();

  Visit visit = coords.visit_to(coords.group, 0);
  if (runs_cell) {
    pass.take_up(visit, stages[0]);
    for (int count = 0; count < STAGES; count++) pass.fetch(visit.later(count), stages[count]);
  }
  for (bool was_parked = false; coords.runs_mma || runs_cell;) {
    const Visit next = coords.after(visit);
    context.move_to(visit);
    if (coords.runs_mma && !visit.first()) context.multiply(next);
    if (runs_cell) {
      Stage& stage = stages[Word(visit.count) % STAGES];
      pass.run(visit, stage, was_parked);
      if constexpr (INTERLEAVED) {
        if (visit.last()) pass.store_last_state(visit);
        was_parked = next.tile != visit.tile && !next.first();
        if (next.tile != visit.tile) pass.park(visit), pass.take_up(next, stage);
      }
      pass.fetch(INTERLEAVED ? next : visit.later(STAGES), stage);
    }
    context.end_turn();
    if (!next.exists()) break;
    visit = next;
  }
  if (!INTERLEAVED && runs_cell) pass.store_last_state(visit);
  if (BACKWARD && runs_cell) pass.store_gradients();
  wait_for_copies<0>();
  Roles::sync_peers();
  if (coords.runs_mma) context.finish(visit);
}

// With warp specialisation each role gets a copy of the loop, from which the compiler drops the other's work.
KERNEL(time_loop, BLOCK_THREADS, Arguments) {
  if constexpr (!SPECIALISED) {
    loop({args});
  } else if (thread_index() < 32 * CELL_WARPS) {
    trade_registers<SET_LAUNCH_REGISTERS, SET_CELL_REGISTERS>();
    loop({args, false, true});
  } else {
    trade_registers<SET_LAUNCH_REGISTERS, SET_MMA_REGISTERS>();
    loop({args, true, false});
  }
}
