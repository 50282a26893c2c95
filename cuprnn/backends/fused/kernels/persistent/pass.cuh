// A thread's way through a pass: its inputs, its state, and all that `Cell::visit` may ask of it.
#pragma once

#include "context.cuh"

// One of a visit's two steps, for the thread's sequence.
struct Step {
  int row, time;  // the row is −1 if the sequence has no such step
  bool live, restarts;
  INLINE bool exists() const { return row >= 0; }
};

struct Pass {
  Context& context;
  const Coords& coords = context.coords;
  const Arguments& args = coords.args;
  const Strand strand = args.strand_at(coords.strand);
  const int thread = coords.thread;
  const Word key = args.noise.key(args.member_of(coords.strand), coords.layer);
  const float dropout_scale = args.noise.recurrent_scale, zoneout = args.noise.zoneout;
  const Blocks<VECTORS> vectors = load_vectors();
  Blocks<GRADIENT_VECTORS> gradients = zeros<GRADIENT_VECTORS>();
  Blocks<CARRIED> carried = zeros<CARRIED>();
  Word caller;  // the sequence's number, for the random numbers

  // Of the visit under way.
  Visit visit;
  const Stage* stage;
  Step before, after;

  INLINE void run(const Visit& now, const Stage& arrived, bool was_parked) {
    wait_for_copies<STAGES - 1>();
    visit = now, stage = &arrived;
    before = step_of(false), after = step_of(true);
    if (INTERLEAVED && was_parked)
      EACH(block, CARRIED) carried[block] = arrived.parked[block][thread];
    Cell::visit(*this, carried);
  }

  // Starts copying a later visit's inputs.
  INLINE void fetch(const Visit& later, Stage& target) const {
    EACH(is_after, 2)
      if (is_after ? FETCHES_AFTER : FETCHES_BEFORE) fetch_step(later, is_after, target);
    end_copies();
    // Loads return in order, so a copy that had to go to DRAM would hold up the polling behind it.
    if constexpr (ROUTE == Route::l2) {
      const auto [row, stride] = coords.row(later, later.count - !FETCHES_AFTER);
      if (row >= 0) prefetch(row + (INTERLEAVED ? 1 : 3) * stride);
    }
  }

  // Turns to a tile. Its state is the given one at first, and later the parked one.
  INLINE void take_up(const Visit& next, Stage& target) {
    caller = args.batch.caller(at_most(int(args.batch.sequences) - 1, coords.sequence(next)));
    if (!next.first()) {
      if constexpr (INTERLEAVED)
        EACH(block, CARRIED) start_copy(target.parked[block][thread], parked(next, block), true);
      return;
    }
    carried = zeros<CARRIED>();
    for_state(next, [&](int block, int u, int state, Index at) {
      carried[block][u] = coords.resumes() ? resting(next, block)[u] : args.states.read(state, at);
    });
  }

  INLINE void park(const Visit& done) const {
    EACH(block, CARRIED) *parked(done, block) = carried[block];
  }

  INLINE void store_last_state(const Visit& done) const {
    for_state(done, [&](int block, int u, int state, Index at) {
      const bool is_cut =
          BACKWARD && args.states.is_cut(args.batch, args.member_of(coords.strand), coords.sequence(done));
      if (coords.finishes()) args.states.write(state, at, is_cut ? 0 : carried[block][u]);
      else resting(done, block)[u] = carried[block][u];
    });
  }

  INLINE void store_gradients() const {
    if (!coords.has_units || !args.partials) return;
    const Index row = coords.group_number() * TILE_SEQUENCES + coords.tile_sequence;
    EACH(number, GRADIENT_VECTORS) {
      float* const own = args.partials + (row * GRADIENT_VECTORS + number) * PITCH + coords.unit;
      store(own, coords.resumes() ? gradients[number] + load<Units>(own) : gradients[number]);
    }
  }

  // What the cell reads.

  INLINE bool ends_step() const { return !visit.first(); }
  INLINE bool begins_step() const { return !visit.last(); }
  INLINE Units staged(int number) const { return unpack(stage->tape[number][thread]); }
  INLINE Units dy(int number) const { return unpack(stage->dy[number][thread]); }
  INLINE float scalar(int number) const { return stage->scalars[number][thread]; }
  INLINE Units vector(int number) const { return vectors[number]; }

  INLINE Units staged_bounded(int number) const { return unpack_as_float16(stage->tape[number][thread]); }

  // The inverse of `save_wide`.
  INLINE Units staged(int first, int second) const {
    return unpack_bits(stage->tape[first][thread], stage->tape[second][thread]);
  }

  INLINE Units hits(const Step& step, int purpose, int first_column) const {
    const Word row = args.noise.of_row(key, coords.direction, purpose, step.time, caller);
    return for_units([&](int u) { return args.noise.hits(row, purpose, first_column + coords.unit + u); });
  }

  INLINE Units uniform(const Step& step, int purpose, int first_column) const {
    const Word row = args.noise.of_row(key, coords.direction, purpose, step.time, caller);
    return for_units([&](int u) { return Noise::uniform(row, first_column + coords.unit + u); });
  }

  // What needs other threads. Units beyond a block's width may hold anything, and must not reach those.

  template <int BLOCK_WIDTH> INLINE Units real_part(const Units& a, float filler = 0) const {
    if constexpr (BLOCK_WIDTH == GROUP_BLOCKS * UNITS && ROW_LANES * WIDTH == UNITS) return a;
    return for_units([&](int u) { return coords.is_real(u, BLOCK_WIDTH) ? a[u] : filler; });
  }

  template <int BLOCK_WIDTH> INLINE float own_sum(const Units& a) const {
    const Units real = real_part<BLOCK_WIDTH>(a);
    float sum = real[0];
    EACH(u, WIDTH - 1) sum += real[u + 1];
    return sum;
  }

  template <int BLOCK_WIDTH> INLINE float own_max(const Units& a) const {
    const Units real = real_part<BLOCK_WIDTH>(a, -op::infinity());
    float most = real[0];
    EACH(u, WIDTH - 1) most = largest(most, real[u + 1]);
    return most;
  }

  template <int MAXIMA, int N> INLINE void reduce_rows(float (&shares)[N]) {
    context.totals.reduce<MAXIMA>(shares);
  }
  template <class Own = Context> INLINE void send(const Operand& a) { static_cast<Own&>(context).send(a); }
  template <class Own = Context> INLINE Product receive() { return static_cast<Own&>(context).receive(); }
  template <class Own = Context> INLINE Product gemm(const Operand& a) {
    return static_cast<Own&>(context).gemm(a);
  }

  // What the cell writes. Forward, the row is that of the step before.

  template <int START, int BLOCK_WIDTH> INLINE void show(const Units& y) const {
    if (is_within(BLOCK_WIDTH)) store(output(before.row) + START, pack(real_part<BLOCK_WIDTH>(y)));
  }

  INLINE void save(int slot, const Units& a) const {
    store(in_tape(strand.tape, before.row, slot), pack_finite(a));
  }
  INLINE void save_bounded(int slot, const Units& a) const {
    store(in_tape(strand.tape, before.row, slot), pack_as_float16(a));
  }
  INLINE void save_operand(int slot, const Units& a) const {
    store(in_tape(strand.tape, before.row, slot), pack(a));
  }

  INLINE void save_wide(int slot, const Units& a) const {
    EACH(half, 2) store(in_tape(strand.tape, before.row, slot + half), pack_bits(a, half));
  }

  INLINE void save_scalar(int number, float value) const {
    if (coords.unit == 0) row_of(strand.scalars, before.row, SCALARS)[number] = value;
  }

  INLINE void trace(int block, const Units& a) const {
    const Index row = coords.strand * args.batch.capacity + before.row;
    store(args.traced + (row * TRACED + block) * PITCH + coords.unit, a);
  }

  template <int BLOCK_WIDTH> INLINE void store_gradient(const Step& step, int slot, const Units& a) const {
    store(in_tape(strand.spent, step.row, slot), pack(real_part<BLOCK_WIDTH>(a)));
  }

  INLINE void add_gradient(int number, const Units& a) { gradients[number] = gradients[number] + a; }

  // The rest serves the above.

  template <int N> static INLINE Blocks<N> zeros() {
    Blocks<N> blocks;
    EACH(block, at_least(1, N)) blocks[block] = 0;
    return blocks;
  }

  INLINE Blocks<VECTORS> load_vectors() const {
    const Parameters parameters = args.parameters_of(coords.strand);
    Blocks<VECTORS> blocks;
    EACH(number, VECTORS)
      blocks[number] = for_units([&](int u) { return Cell::vector(parameters, number, coords.unit + u); });
    return blocks;
  }

  // Whether the thread has units of a block that is padded only to a multiple of 8.
  INLINE bool is_within(int width) const { return width + 8 > PITCH || coords.unit < ceil_div(width, 8) * 8; }

  INLINE Real* in_tape(Real* tape /* (N, SLOTS, PITCH) */, int row, int slot) const {
    return row_of(tape + coords.unit, row, SLOTS * PITCH) + slot * PITCH;
  }

  INLINE Real* output(int row) const {
    return row_of(strand.y + coords.unit, row, (WAVEFRONT ? 1 : int(args.directions)) * OUTPUT_PITCH);
  }

  INLINE const Word* flags_of(int row) const {
    return row_of(args.flags + (WAVEFRONT ? 0 : coords.strand * args.batch.capacity), row, 1);
  }

  INLINE Step step_of(bool is_after) const {
    const int time = coords.time(visit, visit.count - !is_after);
    if (!(is_after ? FETCHES_AFTER : FETCHES_BEFORE)) return {-1, time};
    const int row = stage->rows[fetched_at(is_after)][thread];
    const Word flags = FLAGS ? stage->flags[fetched_at(is_after)][thread] : 0;
    return {row, time, MASK ? (flags & UNMASKED) != 0 : row >= 0, RESTART && (flags & RESTARTS)};
  }

  INLINE void fetch_step(const Visit& later, bool is_after, Stage& target) const {
    const int found = coords.row(later, later.count - !is_after).number;
    const bool exists = found >= 0;
    const int row = exists ? found : coords.any_row();
    target.rows[fetched_at(is_after)][thread] = found;
    const Real* const first_slot = in_tape(strand.tape, row, 0);
    EACH(number, STAGED)
      if (staged_block(number).is_after == is_after)
        start_copy(target.tape[number][thread], first_slot + staged_block(number).slot * PITCH, exists);
    if constexpr (FLAGS) start_copy(target.flags[fetched_at(is_after)][thread], flags_of(row), exists);
    if (!BACKWARD || !is_after) return;
    EACH(number, DY_BLOCKS) {
      const bool is_given = exists && strand.y && is_within(dy_span(number).width);
      start_copy(target.dy[number][thread], is_given ? output(row) + dy_span(number).start : first_slot,
                 is_given);
    }
    EACH(number, BACKWARD * SCALARS)
      start_copy(target.scalars[number][thread], row_of(strand.scalars, row, SCALARS) + number, exists);
  }

  INLINE void prefetch(int row) const {
    if (Word(row) >= Word(args.batch.capacity)) return;
    EACH(number, STAGED) prefetch_to_l2(in_tape(strand.tape, row, staged_block(number).slot));
    if (BACKWARD && strand.y) prefetch_to_l2(output(row));
    if constexpr (BACKWARD && SCALARS) prefetch_to_l2(row_of(strand.scalars, row, SCALARS));
    if constexpr (FLAGS) prefetch_to_l2(flags_of(row));
  }

  INLINE Units* parked(const Visit& of, int block) const {
    Units* const own = args.parked + (coords.rank * CARRIED * CELL_THREADS + thread);
    return row_of(own, coords.tile_number(of.tile), GROUP_BLOCKS * CARRIED * CELL_THREADS) +
           block * CELL_THREADS;
  }

  INLINE float* resting(const Visit& of, int block) const {
    const Index row = coords.strand * args.batch.sequences + coords.sequence(of);
    return args.resting + (row * STATE_BLOCKS + block) * PITCH + coords.unit;
  }

  // Calls `use(block, u, state, at)` for each of the thread's values in the states.
  template <class Use> INLINE void for_state(const Visit& of, Use use) const {
    if (coords.sequence(of) >= args.batch.sequences) return;
    const int level = coords.layer * int(args.directions) + coords.direction;
    const Index row = args.states.row(args.batch, args.member_of(coords.strand), level, coords.sequence(of));
    EACH(block, STATE_BLOCKS) {
      const StateBlock own = state_block(block);
      EACH(u, WIDTH)
        if (coords.is_real(u, own.width))
          use(block, u, own.state, row * own.state_width + own.start + coords.unit + u);
    }
  }
};
