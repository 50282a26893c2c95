// One layer's recurrence, backward. It leaves the gates' gradients in the tape, for cuBLAS or norms.cu.
#include "finish.cuh"
#include "prepare.cuh"
#include "time_loop.cuh"

// A visit completes the state's gradient with the product's share, and takes it through one step.
struct Backward : Pass {
  Packed fetched[slots::COUNT];

  INLINE void run(const Visit& visit, const Stage& stage) {
    const Units dy = unpack(stage.dy[0][thread]);
    EACH(slot, slots::COUNT) fetched[slot] = is_read(slot) ? stage.tape[slot - FIRST_READ][thread] : Packed{};
    if (!visit.first()) state.h += context.after_dropout(context.receive()[0]);
    if constexpr (RESTART) {
      context.add_gradient(vectors::FRESH_H, where(restarts, state.h, 0));
      context.add_gradient(vectors::FRESH_C, where(restarts, state.c, 0));
      state = where(restarts, State{0, 0}, state);
    }
    if (visit.last()) return;

    const State old = {saved(slots::OLD_H), HAS_C ? saved(slots::OLD_C) : 0};
    Record record = {saved_gates(slots::ACTIVATED), HAS_EXTRA ? saved(slots::EXTRA) : 0};
    if constexpr (LAYER_NORM) record.c_moments = stage.moments[1][thread];
    const State dnew = where(live, State{state.h + dy, state.c}, State{0, 0});
    const State dcell = ZONEOUT ? State{h_stays.choose(0, dnew.h), c_stays.choose(0, dnew.c)} : dnew;
    Gates dshares[2];
    State dold = Cell::backward(context, record, old, dcell, dshares[0], dshares[1]);
    if constexpr (ZONEOUT) dold = {dold.h + h_stays.choose(dnew.h, 0), dold.c + c_stays.choose(dnew.c, 0)};

    if constexpr (LAYER_NORM) {
      const Gates product = saved_gates(slots::RECURRENT);
      context.send(
          context.norm_backward(vectors::RECURRENT_GAIN, stage.moments[0][thread], product, dshares[1]));
    } else {
      context.send(dshares[1]);
    }

    add_bias_gradients(dshares);
    state = where(live, dold, state);
    if (row < 0) return;
    EACH(g, GATES) save(slots::ACTIVATED + g, dshares[0][g]);
    if constexpr (SEPARATE_GATE >= 0) save(slots::EXTRA, dshares[1][SEPARATE_GATE]);
    if constexpr (RECURRENT_DROPOUT) save(slots::OLD_H, context.after_dropout(old.h));
  }

 private:
  INLINE Units saved(int slot) const { return unpack(fetched[slot]); }

  INLINE Gates saved_gates(int first_slot) const {
    Gates gates;
    EACH(g, GATES) gates[g] = saved(first_slot + g);
    return gates;
  }

  INLINE void add_bias_gradients(const Gates (&dshares)[2]) {
    EACH(g, GATES) context.add_gradient(vectors::BIAS + g, dshares[0][g]);
    if constexpr (SEPARATE_GATE >= 0) context.add_gradient(vectors::SEPARATE_BIAS, dshares[1][SEPARATE_GATE]);
  }
};

KERNEL(recur, BLOCK_THREADS, Arguments) { run_time_loop<Backward>(args); }
