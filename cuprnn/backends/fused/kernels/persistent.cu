// The persistent time loop: one launch runs every step of a pass, with the recurrent matrix resident on chip.
#include "persistent/pass.cuh"
#include "persistent/prepare.cuh"

INLINE void loop(const Coords& coords) {
  Context context(coords);
  Pass pass{context};
  Stage* const stages = shared_memory<Context::Shared>().stages;
  const bool runs_cell = coords.runs_cell();

  Iteration iteration = coords.iteration_of(coords.group, 0);
  if (runs_cell) {
    pass.take_up(iteration, stages[0]);
    for (int count = 0; count < STAGES; count++) pass.fetch(iteration.later(count), stages[count]);
  }
  for (bool was_parked = false; coords.runs_mma || runs_cell;) {
    const Iteration next = coords.after(iteration);
    context.move_to(iteration);
    if (coords.runs_mma && !iteration.first()) context.multiply(next);
    if (runs_cell) {
      Stage& stage = stages[Word(iteration.count) % STAGES];
      pass.run(iteration, stage, was_parked);
      if constexpr (INTERLEAVED) {
        if (iteration.last()) pass.store_last_state(iteration);
        was_parked = next.tile != iteration.tile && !next.first();
        if (next.tile != iteration.tile) pass.park(iteration), pass.take_up(next, stage);
      }
      pass.fetch(INTERLEAVED ? next : iteration.later(STAGES), stage);
    }
    context.end_turn();
    if (!next.exists()) break;
    iteration = next;
  }
  if (!INTERLEAVED && runs_cell) pass.store_last_state(iteration);
  if (BACKWARD && runs_cell) pass.store_gradients();
  wait_for_copies<0>();
  Roles::sync_peers();
  if (coords.runs_mma) context.finish(iteration);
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
