// A thread's way through a pass: its inputs, its state, and all that `Cell::iterate` may ask of it.
#pragma once

#include "persistent/context.cuh"

// One of an iteration's two steps, for the thread's sequence.
struct Step {
  int row, time;  // the row is −1 if the sequence has no such step
  bool live, restarts;
  INLINE bool exists() const { return row >= 0; }
};

// The cell reads its feeds before the product, and some have accumulators of their own.
constexpr bool RECEIVES_FIRST = BLOCKS > ACCUMULATOR_BLOCKS;

// `wait_keeping_l1` waits for every closed group of copies. So only the next `fetch` closes a group, when
// DRAM has had an iteration to answer.
constexpr bool CLOSES_LATE = STAGES > 1 && !INTERLEAVED;

struct Pass {
  Context& context;
  const Coords& coords = context.coords;
  const Arguments& args = coords.args;
  const Chain chain = args.chain_at(coords.chain);
  const int thread = SHARES_ENTRY ? at_most(OWNERS, coords.thread) : coords.thread;
  const bool has_entry = !SHARES_ENTRY || thread < OWNERS;
  const Word key = args.noise.key(args.member_of(coords.chain), coords.layer);
  const float dropout_scale = args.noise.recurrent_scale, zoneout = args.noise.zoneout;
  const Blocks<VECTORS> vectors = load_vectors();
  Blocks<GRADIENT_VECTORS> gradients = zeros<GRADIENT_VECTORS>();
  Blocks<CARRIED> carried = zeros<CARRIED>();
  Word caller;  // the sequence's number, for the random numbers

  // Of the iteration under way.
  Iteration iteration;
  const Stage* stage;
  Step before, after;
  Sums sums;  // if RECEIVES_FIRST

  INLINE void run(const Iteration& now, const Stage& arrived, bool was_parked) {
    wait_for_copies<STAGES - 1 - CLOSES_LATE>();
    iteration = now, stage = &arrived;
    before = step_of(false), after = step_of(true);
    if (INTERLEAVED && was_parked)
      EACH(block, CARRIED) carried[block] = arrived.parked[block][thread];
    if (RECEIVES_FIRST && ends_step()) sums = context.receive();
    Cell::iterate(*this, carried);
  }

  // Starts copying a later iteration's inputs.
  INLINE void fetch(const Iteration& later, Stage& target) const {
    if (CLOSES_LATE) end_copies();
    EACH(is_after, 2)
      if (has_entry && (is_after ? FETCHES_AFTER : FETCHES_BEFORE)) fetch_step(later, is_after, target);
    context.fetch_rows(later);
    if (!CLOSES_LATE) end_copies();
    // Loads return in order, so a copy that had to go to DRAM would hold up the polling behind it.
    if constexpr (ROUTE == Route::l2) {
      const auto [row, stride] = coords.row(later, later.count - !FETCHES_AFTER);
      if (row >= 0) prefetch(row + (INTERLEAVED ? 1 : 3) * stride);
    }
  }

  // Turns to a tile. At first its state is the given one.
  INLINE void take_up(const Iteration& next) {
    caller = args.batch.caller(at_most(int(args.batch.sequences) - 1, coords.sequence(next)));
    if (__builtin_expect(!next.first(), 1)) return;
    carried = zeros<CARRIED>();
    for_state(next, [&](int block, int u, int state, Index at) {
      carried[block][u] = coords.resumes() ? resting(next, block)[u] : args.states.read(state, at);
    });
  }

  // After `done` comes `next`, and `later` finds its state in `target`. With one stage those two are the
  // same.
  INLINE void change_tiles(const Iteration& done, const Iteration& next, const Iteration& later,
                           Stage& target) {
    const bool stays = next.tile == done.tile, returns = later.tile == done.tile;
    if (!stays && returns)
      EACH(block, CARRIED) target.parked[block][thread] = carried[block];
    if (!stays && !returns)
      EACH(block, CARRIED) *parked(done, block) = carried[block];
    if (!returns && !later.first() && (STAGES == 1 || later.tile != next.tile))
      EACH(block, CARRIED) start_copy(target.parked[block][thread], parked(later, block), true);
    if (!stays) take_up(next);
  }

  INLINE void store_last_state(const Iteration& done) const {
    for_state(done, [&](int block, int u, int state, Index at) {
      const bool is_cut =
          BACKWARD && args.states.is_cut(args.batch, args.member_of(coords.chain), coords.sequence(done));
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

  INLINE bool ends_step() const { return !iteration.first(); }
  INLINE bool begins_step() const { return !iteration.last(); }
  INLINE float scalar(int number) const { return stage->scalars[number][thread]; }
  INLINE Units vector(int number) const { return vectors[number]; }

  INLINE Units staged(int number) const {
    if constexpr (!FEEDS_INSIDE) return unpack(stage->tape[number][thread]);
    const int slot = staged_block(number).slot;
    if (feed_slot(slot).block < 0) return -0.0f;  // adding it takes no instruction
    if (feed_slot(slot).is_kept && before.exists()) save(slot, sums[feed_slot(slot).block]);
    return sums[feed_slot(slot).block];
  }

  INLINE Units dy(int number) const {
    Packed words = stage->dy[number][thread];
    if (is_shifted(dy_span(number)) && Index(output(dy_span(number), after.row)) & 2)
      EACH(w, PACKED_WORDS)
        words[w] = words[w] >> 16 | (w + 1 < PACKED_WORDS ? words[w + 1] : stage->dy_ends[number][thread])
                                        << 16;
    return unpack(words);
  }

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
  INLINE void send(const Operand& a) { context.send(a); }
  INLINE Sums receive() { return RECEIVES_FIRST ? sums : context.receive(); }

  // The same for a round in the middle of the cell.
  template <int ROUND, class Own = Context> INLINE void send(const Operand& a) {
    static_cast<Own&>(context).template send<ROUND>(a);
  }
  template <int ROUND, class Own = Context> INLINE Sums receive() {
    return static_cast<Own&>(context).template product<ROUND>();
  }

  // What the cell writes. Forward, the row is that of the step before.

  template <int SHOWN, int START, int BLOCK_WIDTH> INLINE void show(const Units& y) const {
    constexpr Span SPAN = {SHOWN, START, BLOCK_WIDTH};
    constexpr int BYTES = part_bytes(SPAN);
    char* const target = output(SPAN, before.row);
    if constexpr (TRACES && SHOWN) {
      EACH(u, WIDTH)
        if (coords.is_real(u, BLOCK_WIDTH)) store(target + u * sizeof(float), y[u]);
      return;
    }
    const Packed words = pack(real_part<BLOCK_WIDTH>(y));
    EACH(part, int(sizeof(Packed)) / BYTES) {
      if (!has_room(SPAN, part * BYTES / int(sizeof(Real)))) continue;
      if constexpr (is_shifted(SPAN))
        store(target + 2 * part, (unsigned short)(words[part / 2] >> part % 2 * 16));
      else {
        Words<at_least(1, BYTES / 4)> own;
        EACH(w, BYTES / 4) own[w] = words[part * BYTES / 4 + w];
        store(target + part * BYTES, own);
      }
    }
  }

  // Whether the thread has to move its units of a value that is so wide, to the tape or from it.
  INLINE bool holds(int width) const {
    return GEMMS < 2 || width > PITCH - 8 || coords.unit < ceil_div(width, 8) * 8;
  }

  INLINE void save(int slot, const Units& a) const {
    store(in_tape(chain.tape, before.row, slot), pack_finite(a));
  }
  INLINE void save_bounded(int slot, const Units& a) const {
    store(in_tape(chain.tape, before.row, slot), pack_as_float16(a));
  }
  INLINE void save_operand(int slot, const Units& a) const {
    store(in_tape(chain.tape, before.row, slot), pack(a));
  }

  INLINE void save_wide(int slot, const Units& a) const {
    EACH(half, 2) store(in_tape(chain.tape, before.row, slot + half), pack_bits(a, half));
  }

  INLINE void save_scalar(int number, float value) const {
    if (coords.unit == 0) row_of(chain.scalars, before.row, SCALARS)[number] = value;
  }

  template <int BLOCK_WIDTH> INLINE void store_gradient(const Step& step, int slot, const Units& a) const {
    const Packed words = pack(real_part<BLOCK_WIDTH>(a));
    context.keep_gradient(iteration.count, slot, words);
    if (!SUMS_INSIDE || chain.dslots) store(in_tape(chain.dslots, step.row, slot), words);
  }

  INLINE void add_gradient(int number, const Units& a) { gradients[number] = gradients[number] + a; }

  // The rest serves the above.

  template <int N> static INLINE Blocks<N> zeros() {
    Blocks<N> blocks;
    EACH(block, at_least(1, N)) blocks[block] = 0;
    return blocks;
  }

  INLINE Blocks<VECTORS> load_vectors() const {
    const Parameters parameters = args.parameters_of(coords.chain);
    Blocks<VECTORS> blocks;
    EACH(number, VECTORS)
      blocks[number] = for_units([&](int u) { return Cell::vector(parameters, number, coords.unit + u); });
    return blocks;
  }

  // For the thread's unit `u`.
  INLINE bool has_room(const Span& span, int u) const {
    return room_of(span) == PITCH || coords.unit + u < room_of(span);
  }

  INLINE Real* in_tape(Real* tape /* (N, SLOTS, PITCH) */, int row, int slot) const {
    return row_of(tape + coords.unit, row, SLOTS * PITCH) + slot * PITCH;
  }

  // Where the thread's units of a span lie.
  INLINE char* output(const Span& span, int row) const {
    const int column = span.start + coords.unit;
    const int pitch = !WAVEFRONT ? int(args.directions) * Y_PITCH : BACKWARD ? Y_PITCH : int(chain.y_pitch);
    if (!span.shown) return (char*)row_of(chain.y + column, row, pitch);
    const Further& own = args.further[span.shown - 1];
    const Index first = coords.direction * own.direction + args.member_of(coords.chain) * own.member;
    return row_of(own.values + first + column * sizeof(Element<TRACES>), row, own.row);
  }

  INLINE bool has_dy(const Span& span) const {
    return span.shown ? args.further[span.shown - 1].values != nullptr : chain.y != nullptr;
  }

  INLINE const Word* flags_of(int row) const {
    return row_of(args.flags + (WAVEFRONT ? 0 : coords.chain * args.batch.capacity), row, 1);
  }

  INLINE Step step_of(bool is_after) const {
    const int time = coords.time(iteration, iteration.count - !is_after);
    if (!(is_after ? FETCHES_AFTER : FETCHES_BEFORE)) return {-1, time};
    const int row = has_entry ? stage->rows[fetched_at(is_after)][thread] : -1;
    const Word flags = FLAGS ? stage->flags[fetched_at(is_after)][thread] : 0;
    return {row, time, MASK ? (flags & UNMASKED) != 0 : row >= 0, RESTART && (flags & RESTARTS)};
  }

  INLINE void fetch_step(const Iteration& later, bool is_after, Stage& target) const {
    const int found = coords.row(later, later.count - !is_after).number;
    const bool exists = found >= 0;
    const int row = exists ? found : coords.any_row();
    target.rows[fetched_at(is_after)][thread] = found;
    const Real* const first_slot = in_tape(chain.tape, row, 0);
    EACH(number, READS_TAPE)
      if (staged_block(number).is_after == is_after)
        start_copy(target.tape[number][thread], first_slot + staged_block(number).slot * PITCH,
                   exists && holds(staged_block(number).width));
    if constexpr (FLAGS) start_copy(target.flags[fetched_at(is_after)][thread], flags_of(row), exists);
    if (!BACKWARD || !is_after) return;
    if constexpr (DY_BLOCKS > 0) fetch_dy(row, exists, target);
    EACH(number, BACKWARD * SCALARS)
      start_copy(target.scalars[number][thread], row_of(chain.scalars, row, SCALARS) + number, exists);
  }

  // Of that block and the later ones.
  template <int NUMBER = 0> INLINE void fetch_dy(int row, bool exists, Stage& target) const {
    constexpr Span SPAN = dy_span(NUMBER);
    constexpr int BYTES = at_most(16, at_least(4, part_bytes(SPAN))), PARTS = sizeof(Packed) / BYTES;
    constexpr bool SHIFTS = is_shifted(SPAN);
    const bool is_given = exists && has_dy(SPAN);
    const Real* const first = is_given ? (Real*)output(SPAN, row) : in_tape(chain.tape, row, 0);
    const int shift = SHIFTS && Index(first) & 2;
    EACH(part, PARTS + SHIFTS) {
      const int u = part * BYTES / int(sizeof(Real)) - shift;
      const int bytes = has_room(SPAN, u + SHIFTS) ? BYTES : 2 * has_room(SPAN, u);
      void* const own = part < PARTS ? (void*)((char*)&target.dy[NUMBER][thread] + part * BYTES)
                                     : &target.dy_ends[NUMBER][thread];
      if constexpr (SHIFTS)
        start_partial_copy<BYTES>(own, first + u, is_given ? bytes : 0, row == coords.all_rows - 1);
      else copy_async<BYTES>(own, first + u, is_given && bytes);
    }
    if constexpr (NUMBER + 1 < DY_BLOCKS) fetch_dy<NUMBER + 1>(row, exists, target);
  }

  INLINE void prefetch(int row) const {
    if (Word(row) >= Word(args.batch.capacity)) return;
    EACH(number, READS_TAPE)
      if (holds(staged_block(number).width))
        prefetch_to_l2(in_tape(chain.tape, row, staged_block(number).slot));
    if (INPUTS && coords.unit < INPUTS) prefetch_to_l2(row_of(chain.x + coords.unit, row, INPUTS));
    EACH(number, DY_BLOCKS)
      if (has_dy(dy_span(number)) && has_room(dy_span(number), 0))
        prefetch_to_l2(output(dy_span(number), row));
    if constexpr (BACKWARD && SCALARS) prefetch_to_l2(row_of(chain.scalars, row, SCALARS));
    if constexpr (FLAGS) prefetch_to_l2(flags_of(row));
  }

  INLINE Units* parked(const Iteration& of, int block) const {
    Units* const own = args.parked + (coords.rank * CARRIED * CELL_THREADS + thread);
    return row_of(own, coords.tile_number(of.tile), GROUP_BLOCKS * CARRIED * CELL_THREADS) +
           block * CELL_THREADS;
  }

  INLINE float* resting(const Iteration& of, int block) const {
    const Index row = coords.chain * args.batch.sequences + coords.sequence(of);
    return args.resting + (row * STATE_BLOCKS + block) * PITCH + coords.unit;
  }

  // Calls `use(block, u, state, at)` for each of the thread's values in the states.
  template <class Use> INLINE void for_state(const Iteration& of, Use use) const {
    if (coords.sequence(of) >= args.batch.sequences) return;
    const int level = coords.layer * int(args.directions) + coords.direction;
    const Index row = args.states.row(args.batch, args.member_of(coords.chain), level, coords.sequence(of));
    EACH(block, STATE_BLOCKS) {
      const StateBlock own = state_block(block);
      EACH(u, WIDTH)
        if (coords.is_real(u, own.width))
          use(block, u, own.state, row * own.state_width + own.start + coords.unit + u);
    }
  }
};
