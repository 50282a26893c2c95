// What forward and backward have in common: a thread's state, its inputs and its place in the tape.
#pragma once

#include "context.cuh"

// Forward, a visit finishes the step before it; backward, it begins the step after it. Either way the
// restart that it applies belongs to the step on its other side.
constexpr int CELL_STEP = BACKWARD ? 0 : -1, RESTART_STEP = BACKWARD ? -1 : 0;

struct Pass {
  Context& context;
  const Seat& seat = context.seat;
  const Arguments& args = seat.args;
  const Strand& strand = args.strand[seat.strand];
  const int thread = seat.thread;

  const Word dropout_stream = RECURRENT_DROPOUT ? noise::stream_of(seat, noise::RECURRENT_DROPOUT) : 0;
  const Word h_stream = ZONEOUT ? noise::stream_of(seat, noise::ZONEOUT_H) : 0;
  const Word c_stream = ZONEOUT ? noise::stream_of(seat, noise::ZONEOUT_C) : 0;

  State state;  // backward: its gradient
  Word caller;  // the sequence's number for the random masks
  noise::Hits h_stays, c_stays;

  // Of the visit under way.
  int row;  // -1 if the sequence has no such step
  bool live, restarts;

  INLINE Real* tape(int row, int slot) const {
    return row_of(strand.tape + seat.unit, row, slots::COUNT * PITCH) + slot * PITCH;
  }

  // The thread's units in an array like y.
  template <class Value>
  INLINE Value* output(Value* array /* (N, D, PITCH), from the strand's direction */, int row) const {
    return row_of(array + seat.unit, row, args.directions() * PITCH);
  }

  INLINE RowMoments& moments_of(int row) const { return *row_of(strand.moments, row, 1); }
  INLINE Word* flags_of(int row) const { return row_of(args.flags + seat.direction * args.rows, row, 1); }

  INLINE void save(int slot, const Units& value) const { store(tape(row, slot), pack(value)); }

  // Starts copying a later visit's inputs.
  INLINE void fetch(const Visit& visit, Stage& stage) const {
    const auto [found, stride] = seat.row(visit, visit.count + CELL_STEP);
    const bool exists = found >= 0;
    const int at = exists ? found : seat.any_row();
    stage.row[thread] = found;
    const Real* const first_slot = tape(at, 0);
    EACH(slot, slots::COUNT)
      if (is_read(slot)) start_copy(stage.tape[slot - FIRST_READ][thread], first_slot + slot * PITCH, exists);
    if constexpr (BACKWARD)
      start_copy(stage.dy[0][thread], output(strand.y ? strand.y : strand.tape, at), exists && strand.y);
    if constexpr (BACKWARD && LAYER_NORM)
      EACH(norm, 2) start_copy(stage.moments[norm][thread], &moments_of(at)[1 + norm], exists);
    if constexpr (MASK) start_copy(stage.mask_flags[0][thread], flags_of(at), exists);
    if constexpr (RESTART) {
      const int cut = seat.row(visit, visit.count + RESTART_STEP).number;
      start_copy(stage.restart_flags[0][thread], flags_of(at_least(0, cut)), cut >= 0);
    }
    end_copies();
    // Loads return in order, so a copy that had to go to DRAM would hold up the polling behind it.
    if constexpr (ROUTE == Route::l2)
      if (exists) prefetch(found + (INTERLEAVED ? 1 : 3) * stride);
  }

  INLINE void prefetch(int row) const {
    if (Word(row) >= Word(args.rows)) return;
    EACH(slot, slots::COUNT)
      if (is_read(slot)) prefetch_to_l2(tape(row, slot));
    if (BACKWARD && strand.y) prefetch_to_l2(output(strand.y, row));
    if constexpr (BACKWARD && LAYER_NORM) prefetch_to_l2(&moments_of(row));
    if constexpr (MASK || RESTART) prefetch_to_l2(flags_of(row));
  }

  INLINE void open(const Stage& stage) {
    wait_for_copies<STAGES - 1>();
    row = stage.row[thread];
    live = MASK ? stage.mask_flags[0][thread] & UNMASKED : row >= 0;
    restarts = RESTART && stage.restart_flags[0][thread] & RESTARTS;
  }

  INLINE void draw_zoneout(const Visit& visit) {
    if constexpr (!ZONEOUT || !slots::TAPED) return;
    const int time = seat.time(visit, visit.count + CELL_STEP);
    h_stays = noise::draw(seat, h_stream, time, caller, args.zoneout_threshold);
    c_stays = noise::draw(seat, c_stream, time, caller, args.zoneout_threshold);
  }

  // Turns to a tile. Its state is the given one at first; later the parked one, which `unpark` completes.
  INLINE void take_up(const Visit& visit, Stage& stage) {
    const int sequence = seat.sequence(visit);
    if constexpr (RECURRENT_DROPOUT || ZONEOUT)
      caller = args.callers && sequence < args.sequences ? Word(args.callers[sequence]) : sequence;
    if constexpr (RECURRENT_DROPOUT)
      context.dropped = noise::draw(seat, dropout_stream, 0, caller, args.dropout_threshold);
    if (visit.first()) {
      state = {0, 0};
      if constexpr (LEARNED_STATE && !BACKWARD)
        state = {where(args.learned_h, context.vector(vectors::FRESH_H), 0),
                 where(args.learned_c, context.vector(vectors::FRESH_C), 0)};
      const Real* const h = seat.resumes() ? args.last_h : args.first_h;
      const float* const c = seat.resumes() ? args.last_c : args.first_c;
      for_state(visit, [&](int u, Index at) {
        if (h) state.h[u] = widen(h[at]);
        if (HAS_C && c) state.c[u] = c[at];
      });
    } else if constexpr (INTERLEAVED) {
      EACH(part, 1 + HAS_C) start_copy(stage.parked[part][thread], parked(visit, part), true);
    }
  }

  INLINE void park(const Visit& visit) const {
    EACH(part, 1 + HAS_C) *parked(visit, part) = part ? state.c : state.h;
  }

  INLINE void unpark(const Stage& stage) {
    state = {stage.parked[0][thread], HAS_C ? stage.parked[HAS_C][thread] : 0};
  }

  INLINE void store_last_state(const Visit& visit) const {
    for_state(visit, [&](int u, Index at) {
      args.last_h[at] = narrow(state.h[u]);
      if constexpr (HAS_C) args.last_c[at] = state.c[u];
      if (HAS_C && HALF && !BACKWARD && args.narrow_c) args.narrow_c[at] = narrow(state.c[u]);
    });
    if (LEARNED_STATE && BACKWARD && seat.finishes()) {
      context.add_gradient(vectors::FRESH_H, where(args.learned_h, state.h, 0));
      context.add_gradient(vectors::FRESH_C, where(args.learned_c, state.c, 0));
    }
  }

 private:
  INLINE Units* parked(const Visit& visit, int part) const {
    Units* const own = args.parked + (seat.member * 2 * CELL_THREADS + thread);
    return row_of(own, seat.tile_number(visit.tile), MEMBERS * 2 * CELL_THREADS) + part * CELL_THREADS;
  }

  template <class Use> INLINE void for_state(const Visit& visit, Use use) const {
    const Index first = args.state_at(seat.strand, seat.sequence(visit)) + seat.unit;
    EACH(u, WIDTH)
      if (seat.is_real(u) && seat.sequence(visit) < args.sequences) use(u, first + u);
  }
};
