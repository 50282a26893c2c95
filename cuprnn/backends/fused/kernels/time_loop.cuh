// The one time loop, and what its two passes have in common.
#pragma once

#include "context.cuh"

// Inputs are called into L2 this many steps ahead, and into registers one visit ahead.
constexpr int PREFETCH_STEPS = INTERLEAVED ? 1 : 4;

struct Pass {
  Context& context;
  const Seat& seat = context.seat;
  const Arguments& args = seat.args;

  State state;  // backward: its gradient
  Word caller;  // the sequence's number for the random masks

  // Fetched for the coming visit. They stay as loaded until then, or the thread would wait for them at once.
  Step step;
  unsigned char unmasked, restarts;
  noise::Hits h_stays, c_stays;

  INLINE bool live() const { return step.exists() && (!MASK || unmasked); }

  INLINE Real* tape(int row, int slot) const {
    constexpr int ROW = slots::COUNT * PITCH;
    return row_of(args.tape + (seat.direction * args.rows * ROW + seat.unit), row, ROW) + slot * PITCH;
  }

  // The thread's units in an array like y.
  template <class Value> INLINE Value* output(Value* array /* (N, D, PITCH) */, int row) const {
    return row_of(array + (seat.direction * PITCH + seat.unit), row, int(args.directions) * PITCH);
  }

  INLINE RowMoments* moments_at(int row) const { return row_of(args.moments + seat.direction * args.rows, row, 1); }

  // The row to prefetch, or -1.
  INLINE int row_ahead() const {
    const Word row = step.row + PREFETCH_STEPS * step.stride;
    return step.exists() && row < Word(args.rows) ? int(row) : -1;
  }

  // Takes up a tile's state: the given one, or the one that the last visit parked.
  INLINE void take_up(const Visit& visit) {
    const int sequence = seat.sequence(visit);
    if constexpr (RECURRENT_DROPOUT || ZONEOUT)
      caller = args.callers && sequence < args.sequences ? Word(args.callers[sequence]) : sequence;
    if constexpr (RECURRENT_DROPOUT)
      context.dropped = noise::draw(seat, noise::RECURRENT_DROPOUT, 0, caller, args.dropout_threshold);
    if (visit.first()) {
      state = {0, 0};
      for_state(visit, [&](int u, Index at) {
        if (args.first_h) state.h[u] = widen(args.first_h[at]);
        if (HAS_C && args.first_c) state.c[u] = args.first_c[at];
      });
    } else if (seat.owner) {
      state.h = parked(visit).h;
      if constexpr (HAS_C) state.c = parked(visit).c;
    }
  }

  INLINE void park(const Visit& visit) const {
    if (!seat.owner) return;
    parked(visit).h = state.h;
    if constexpr (HAS_C) parked(visit).c = state.c;
  }

  INLINE void store_last_state(const Visit& visit) const {
    for_state(visit, [&](int u, Index at) {
      args.last_h[at] = narrow(state.h[u]);
      if constexpr (HAS_C) args.last_c[at] = state.c[u];
    });
  }

  // The visit runs the cell on step `count`. After it, or before it in backward, comes the restart of `cut`.
  INLINE void fetch_flags(const Visit& visit, int count, int cut) {
    step = seat.step(visit, count);
    if constexpr (MASK) unmasked = step.exists() ? args.mask[step.row] : false;
    if constexpr (RESTART) {
      const Step restarted = seat.step(visit, cut);
      restarts = restarted.exists() ? args.restart[seat.direction * args.rows + restarted.row] : false;
    }
    if constexpr (ZONEOUT && slots::TAPED) {
      h_stays = noise::draw(seat, noise::ZONEOUT_H, step.time, caller, args.zoneout_threshold);
      c_stays = noise::draw(seat, noise::ZONEOUT_C, step.time, caller, args.zoneout_threshold);
    }
  }

 private:
  INLINE State& parked(const Visit& visit) const {
    return *row_of(args.parked + (seat.member * OWNERS + seat.thread), seat.tile_number(visit.tile), MEMBERS * OWNERS);
  }

  template <class Use> INLINE void for_state(const Visit& visit, Use use) const {
    const Index first = (seat.direction * args.sequences + seat.sequence(visit)) * HIDDEN + seat.unit;
    EACH(u, WIDTH) if (seat.is_real(u) && seat.sequence(visit) < args.sequences) use(u, first + u);
  }
};

template <class OnePass> INLINE void run_time_loop(const Arguments& args) {
  const Seat seat{args};
  Context context(seat);
  OnePass pass{{context}};
  const bool runs_cell = seat.warp_runs_cell();

  Visit visit = seat.visit_to(seat.group, 0);
  pass.take_up(visit);
  pass.fetch(visit);
  while (true) {
    const Visit next = seat.after(visit);
    context.move_to(visit);
    if (!visit.first()) context.multiply(next);
    if (runs_cell) pass.run(visit);
    context.end_turn();
    if (INTERLEAVED && runs_cell && visit.last()) pass.store_last_state(visit);
    if (!next.exists()) break;
    if (runs_cell) {
      if constexpr (INTERLEAVED) pass.park(visit), pass.take_up(next);
      pass.fetch(next);
    }
    visit = next;
  }
  if constexpr (!INTERLEAVED) pass.store_last_state(visit);
  if constexpr (BACKWARD) context.store_gradients();
  Context::sync_peers();
}
