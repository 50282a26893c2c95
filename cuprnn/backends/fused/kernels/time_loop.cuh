// The one time loop. `OnePass` is a `Pass` with `run(visit, stage)`.
#pragma once

#include "pass.cuh"

template <class OnePass> INLINE void loop(const Seat& seat) {
  Context context(seat);
  OnePass pass{{context}};
  Stage* const stages = shared_memory<Context::Shared>().stages;
  const bool runs_cell = seat.has_cell && (CELL_THREADS == CELL_TEAM || seat.thread < CELL_THREADS);

  Visit visit = seat.visit_to(seat.group, 0);
  if (runs_cell) {
    pass.take_up(visit, stages[0]);
    pass.draw_zoneout(visit);
    for (int count = 0; count < STAGES; count++) pass.fetch(visit.later(count), stages[count]);
  }
  for (bool was_parked = false; seat.multiplies || runs_cell;) {
    const Visit next = seat.after(visit);
    context.move_to(visit);
    if (seat.multiplies && !visit.first()) context.multiply(next);
    if (runs_cell) {
      Stage& stage = stages[Word(visit.count) % STAGES];
      pass.open(stage);
      if (INTERLEAVED && was_parked) pass.unpark(stage);
      pass.run(visit, stage);
      if constexpr (INTERLEAVED) {
        if (visit.last()) pass.store_last_state(visit);
        was_parked = next.tile != visit.tile && !next.first();
        if (next.tile != visit.tile) pass.park(visit), pass.take_up(next, stage);
      }
      pass.fetch(INTERLEAVED ? next : visit.later(STAGES), stage);
      pass.draw_zoneout(next);
    }
    context.end_turn();
    if (!next.exists()) break;
    visit = next;
  }
  if (!INTERLEAVED && runs_cell) pass.store_last_state(visit);
  if (BACKWARD && runs_cell) context.store_gradients();
  wait_for_copies<0>();
  Roles::sync_peers();
}

// Each role gets a copy of the loop, from which the compiler drops the other's work.
template <class OnePass> INLINE void run_time_loop(const Arguments& args) {
  if constexpr (!APART) {
    loop<OnePass>({args});
  } else if (thread_index() < 32 * CELL_WARPS) {
    trade_registers<SET_LAUNCH_REGISTERS, SET_CELL_REGISTERS>();
    loop<OnePass>({args, false, true});
  } else {
    trade_registers<SET_LAUNCH_REGISTERS, SET_PRODUCT_REGISTERS>();
    loop<OnePass>({args, true, false});
  }
}
