// One layer's recurrence, forward. The tape arrives holding Wx.
#include "prepare.cuh"
#include "time_loop.cuh"

// A visit finishes the step before it, and sends the h that the next step starts from.
struct Forward : Pass {
  INLINE void run(const Visit& visit, const Stage& stage) {
    if (visit.first()) return send_state(visit);
    Gates shares[2];
    EACH(g, GATES) shares[0][g] = unpack(stage.tape[slots::INPUT + g][thread]);
    const Gates product = shares[1] = context.receive();
    // h is carried as it is returned, so that running in pieces equals running whole.
    const State old = {rounded(state.h), state.c};
    Moments moments[2];
    if constexpr (LAYER_NORM) {
      context.moments(shares, moments);
      EACH(i, 2)
        EACH(g, GATES)
          shares[i][g] =
              moments[i].normalise(shares[i][g]) * context.vector(vectors::INPUT_GAIN + i * GATES + g);
    }
    EACH(g, GATES) shares[0][g] += context.vector(vectors::BIAS + g);
    if constexpr (SEPARATE_GATE >= 0) shares[1][SEPARATE_GATE] += context.vector(vectors::SEPARATE_BIAS);

    Record record;
    const State next = zoned_out(old, Cell::forward(context, shares[0], shares[1], old, record));
    state = where(live, next, old);
    send_state(visit);

    if (row < 0) return;
    store(output(strand.y, row), pack(shown(next.h)));
    if constexpr (MODE == Mode::trace) {
      EACH(g, GATES) save(slots::ACTIVATED + g, shown(record.gates[g]));
      if constexpr (HAS_C) store(output(args.traced_c + seat.direction * PITCH, row), shown(next.c));
    }
    if constexpr (MODE == Mode::train) {
      EACH(g, GATES) save(slots::ACTIVATED + g, record.gates[g]);
      if constexpr (!BORROWS_Y) save(slots::OLD_H, old.h);
      // c may outgrow float16, and an infinity would turn its vanished gradient into NaN.
      if constexpr (HAS_C) save(slots::OLD_C, PRECISION == Precision::float16 ? clip(old.c, 65504) : old.c);
      if constexpr (HAS_EXTRA) save(slots::EXTRA, record.extra);
      if constexpr (LAYER_NORM) {
        EACH(g, GATES) save(slots::RECURRENT + g, product[g]);
        if (seat.unit == 0)
          EACH(norm, 3) moments_of(row)[norm] = HAS_C && norm == 2 ? record.c_moments : moments[norm % 2];
      }
    }
  }

 private:
  INLINE void send_state(const Visit& visit) {
    if (visit.last()) return;
    if constexpr (RESTART)
      state =
          where(restarts, State{context.vector(vectors::FRESH_H), context.vector(vectors::FRESH_C)}, state);
    context.send({context.after_dropout(state.h)});
  }

  INLINE State zoned_out(const State& old, const State& next) const {
    if constexpr (!ZONEOUT) return next;
    if constexpr (MODE == Mode::train) return {h_stays.choose(old.h, next.h), c_stays.choose(old.c, next.c)};
    const float p = args.zoneout;
    return {p * old.h + (1 - p) * next.h, p * old.c + (1 - p) * next.c};
  }

  INLINE Units shown(const Units& value) const { return MASK ? where(live, value, 0) : value; }
};

KERNEL(recur, BLOCK_THREADS, Arguments) { run_time_loop<Forward>(args); }
