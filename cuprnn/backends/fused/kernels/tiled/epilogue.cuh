// The cell, run on a tile's sums while they are in registers.
#pragma once

#include "tiled/pipeline.cuh"

constexpr int AHEAD = at_most(PIECES, SET_AHEAD);  // pieces whose inputs are on their way
constexpr int READS_TAPE = INPUTS ? 0 : STAGED;

// What a piece reads from global memory.
struct Inputs {
  Blocks<CARRIED> carried;
  Packed tape[at_least(1, READS_TAPE)], dy[at_least(1, DY_BLOCKS)];
  Word flags[2];
};

// A thread's part of an iteration.
struct Share {
  const Arguments& args;
  const Iteration& iteration;
  const int warp;        // within the team
  float* const vectors;  // the warp's copy of the tile's
  const int lane = thread_index() % 32;
  const Chain& chain = args.chains[iteration.direction];
  const Rows steps[2] = {iteration.rows(false), iteration.rows(true)};

  INLINE int line(int piece) const {
    return (warp / 4 * STACK + piece % OWN_ROWS / 2) * 64 + warp % 4 * 16 + piece % 2 * 8 + lane / 4;
  }

  INLINE int sequence(int piece) const { return iteration.row_tile * ROWS + line(piece); }
  INLINE int own_unit(int piece) const { return piece / OWN_ROWS * STRIP + lane % 4 * WIDTH; }
  INLINE int unit(int piece) const { return iteration.column * UNITS + own_unit(piece); }
  INLINE int row(int piece, bool is_after) const { return steps[is_after].first + sequence(piece); }
  INLINE bool exists(int piece, bool is_after) const {
    return sequence(piece) < steps[is_after].count && is_within(piece, PITCH);
  }

  // Whether the piece lies in a block that is padded only to a multiple of 8.
  INLINE bool is_within(int piece, int width) const {
    return width + 8 > COLUMN_TILES * UNITS || unit(piece) < ceil_div(width, 8) * 8;
  }

  INLINE Real* in_tape(Real* tape, int piece, bool is_after, int slot) const {
    return row_of(tape + unit(0), row(piece, is_after), SLOTS * PITCH) +
           (slot * PITCH + piece / OWN_ROWS * STRIP);
  }

  INLINE Real* output(int piece, bool is_after) const {
    return row_of(chain.y + unit(0), row(piece, is_after), DIRECTIONS * OUTPUT_PITCH) +
           piece / OWN_ROWS * STRIP;
  }

  INLINE Word* parked(int piece, int block, int part) const {
    constexpr int PARTS = WIDTH / 4, PER_TILE = PIECES * CARRIED * PARTS * TEAM_THREADS;
    Words<4>* const own = row_of(args.parked + (32 * warp + lane),
                                 iteration.row_tile_number() * COLUMN_TILES + iteration.column, PER_TILE);
    return own[((piece * CARRIED + block) * PARTS + part) * TEAM_THREADS].values;
  }

  // A block that is IDLE in an iteration, being unused or zero, matters only after the last.
  INLINE void park(int piece, const Blocks<CARRIED>& carried) const {
    EACH(block, CARRIED) {
      if (IDLE >> block & 1 && iteration.count < iteration.length) continue;
      EACH(part, WIDTH / 4) {
        Words<4> words;
        EACH(i, 4) words[i] = bits_of(carried[block][4 * part + i]);
        store(parked(piece, block, part), words);
      }
    }
  }

  // Another SM may have parked them.
  INLINE void take_up(int piece, Blocks<CARRIED>& carried, int skipped) const {
    EACH(block, CARRIED)
      EACH(part, WIDTH / 4) {
        const Words<4> words = skipped >> block & 1 ? Words<4>{} : load_from_l2(parked(piece, block, part));
        EACH(i, 4) carried[block][4 * part + i] = float_of(words[i]);
      }
  }

  INLINE void fetch(int piece, Inputs& inputs) const {
    EACH(number, READS_TAPE) {
      const StagedBlock own = staged_block(number);
      inputs.tape[number] = load_once<PACKED_WORDS>(in_tape(chain.tape, piece, own.is_after, own.slot),
                                                    exists(piece, own.is_after));
    }
    EACH(number, DY_BLOCKS) {
      const bool is_given = exists(piece, true) && chain.y && is_within(piece, dy_span(number).width);
      inputs.dy[number] = load_once<PACKED_WORDS>(output(piece, true) + dy_span(number).start, is_given);
    }
    EACH(is_after, 2) {
      const bool is_needed = FLAGS && (is_after ? FETCHES_AFTER : FETCHES_BEFORE) && exists(piece, is_after);
      inputs.flags[is_after] =
          is_needed ? args.flags[iteration.direction * args.batch.capacity + row(piece, is_after)] : 0;
    }
  }

  // What must come from DRAM starts on its way before the GEMM does.
  INLINE void prefetch() const {
    constexpr int SECTOR = 32 / sizeof(Real);  // a row's four lanes each take every fourth
    EACH(piece, OWN_ROWS) {
      if (!exists(piece, BACKWARD)) continue;
      const Real *const tape = in_tape(chain.tape, piece, BACKWARD, 0), *const dy = output(piece, true);
      EACH(group, ceil_div(UNITS, 4 * SECTOR)) {
        const int distance = at_most(UNITS - SECTOR, (4 * group + lane % 4) * SECTOR) - own_unit(0);
        EACH(number, READS_TAPE) prefetch_to_l2(tape + distance + staged_block(number).slot * PITCH);
        if (DY_BLOCKS == 1 && chain.y) prefetch_to_l2(dy + distance);
      }
    }
  }

  INLINE void fetch_vectors() const {
    const float* const first =
        args.vectors + (iteration.direction * COLUMN_TILES + iteration.column) * (VECTORS * UNITS);
    for (int at = 4 * lane; at < VECTORS * UNITS; at += 128) copy_async<16>(vectors + at, first + at, true);
    end_copies();
  }

  INLINE void await_vectors() const {
    wait_for_copies<0>();
    sync_warp();
  }

  // Adds up a strip's rows. Each exchange halves the units that a lane has, until it has one.
  INLINE void add_to_partials(int piece, Blocks<GRADIENT_VECTORS>& gradients) const {
    float* const first =
        args.partials + Index(iteration.row_tile_number() * TEAM_WARPS + warp) * (GRADIENT_VECTORS * PITCH);
    EACH(number, GRADIENT_VECTORS) {
      Units& own = gradients[number];
      EACH(level, 3) {
        const int half = WIDTH / 2 >> level, mask = 16 >> level;
        if (!half) own[0] += shuffle_xor(own[0], mask);
        EACH(u, WIDTH / 2)
          if (u < half)
            own[u] = (lane & mask ? own[u + half] : own[u]) +
                     shuffle_xor(lane & mask ? own[u] : own[u + half], mask);
      }
      if (is_within(piece, PITCH) && (WIDTH == 8 || !(lane & 4)))
        add_in_l2(first + number * PITCH + unit(piece) + lane * WIDTH / 32, own[0]);
    }
  }

  // Calls `use(block, u, state, at)` for each of the piece's values in the states.
  template <class Use> INLINE void for_state(int piece, Use use) const {
    if (sequence(piece) >= args.batch.sequences) return;
    const Index row =
        args.states.row(args.batch, 0, int(args.layer) * DIRECTIONS + iteration.direction, sequence(piece));
    EACH(block, STATE_BLOCKS) {
      const StateBlock own = state_block(block);
      EACH(u, WIDTH)
        if (unit(piece) + u < own.width)
          use(block, u, own.state, row * own.state_width + own.start + unit(piece) + u);
    }
  }
};

// One of an iteration's two steps, for a piece's sequence.
struct Step {
  bool is_after, is_there, live, restarts;
  INLINE bool exists() const { return is_there; }
};

// What the cell sees of a piece. A row tile's first iteration has no sums.
template <bool IS_FIRST> struct Piece {
  const Share& share;
  const int piece;
  const Inputs& inputs;
  const float* const sums;  // of the piece's MMA
  Blocks<GRADIENT_VECTORS>& gradients;
  const Arguments& args = share.args;
  const float dropout_scale = args.noise.recurrent_scale, zoneout = args.noise.zoneout;
  const Step before = step_of(false), after = step_of(true);

  INLINE Step step_of(bool is_after) const {
    const bool exists = share.exists(piece, is_after);
    const Word flags = inputs.flags[is_after];
    return {is_after, exists, MASK ? (flags & UNMASKED) != 0 : DENSE || exists,
            RESTART && (flags & RESTARTS)};
  }

  INLINE bool ends_step() const { return !IS_FIRST; }
  INLINE bool begins_step() const { return share.iteration.count < share.iteration.length; }
  INLINE Units dy(int number) const { return unpack(inputs.dy[number]); }
  INLINE Units vector(int number) const {
    return load<Units>(share.vectors + number * UNITS + share.own_unit(piece));
  }

  // `prepare` orders the matrix's columns so that a thread gets all blocks of neighbouring units.
  INLINE Units summed(int block) const {
    const int first = place_of(block) * UNITS / 2 + piece / OWN_ROWS * 2 * WIDTH + piece % 2 * 2;
    return for_units([&](int u) { return sums[first + u / 2 * 4 + u % 2]; });
  }

  INLINE Product receive() const {
    Product product;
    const bool is_stray = ON_TAPE && !DENSE && !before.exists();  // the tape has another step's row there
    EACH(block, ACCUMULATOR_BLOCKS) product[block] = is_stray ? 0 : summed(block);
    return product;
  }

  INLINE Units staged(int number) const {
    if constexpr (!INPUTS) return unpack(inputs.tape[number]);
    const int slot = staged_block(number).slot;
    if (feed_slot(slot).block < 0) return -0.0f;  // adding it takes no instruction
    const Units feed = summed(feed_slot(slot).block);
    if (feed_slot(slot).is_kept && before.exists()) save(slot, feed);
    return feed;
  }

  INLINE Units staged_bounded(int number) const { return unpack_as_float16(inputs.tape[number]); }

  INLINE Units staged(int first, int second) const {
    return unpack_bits(inputs.tape[first], inputs.tape[second]);
  }

  INLINE Word noise_of(const Step& step, int purpose) const {
    const Word caller = args.batch.caller(at_most(int(args.batch.sequences) - 1, share.sequence(piece)));
    return args.noise.of_row(args.noise.key(0, args.layer), share.iteration.direction, purpose,
                             share.steps[step.is_after].time, caller);
  }

  INLINE Units hits(const Step& step, int purpose, int first_column) const {
    const Word row = noise_of(step, purpose);
    return for_units(
        [&](int u) { return args.noise.hits(row, purpose, first_column + share.unit(piece) + u); });
  }

  INLINE Units uniform(const Step& step, int purpose, int first_column) const {
    const Word row = noise_of(step, purpose);
    return for_units([&](int u) { return Noise::uniform(row, first_column + share.unit(piece) + u); });
  }

  // Pieces beyond PITCH are never stored.
  template <int BLOCK_WIDTH> INLINE Units real_part(const Units& a) const {
    return for_units(
        [&](int u) { return BLOCK_WIDTH == PITCH || share.unit(piece) + u < BLOCK_WIDTH ? a[u] : 0; });
  }

  INLINE void send(const Operand& operand) const {
    if (ON_TAPE || !share.is_within(piece, PITCH)) return;
    char* const first = share.iteration.operand(share.iteration.count);
    EACH(block, OPERAND_BLOCKS) {
      constexpr bool IS_EVEN = PITCH % CHUNK == 0;  // then all blocks are a constant apart
      const Word k = share.unit(piece) + !IS_EVEN * block * PITCH;
      Packed words = pack(operand[block]);
      EACH(w, PACKED_WORDS) words[w] = as_factor(words[w]);
      char* const own = first + (k / CHUNK * ROWS * LINE + swizzled(share.lane / 4, k % CHUNK) +
                                 share.line(0) / 8 * 8 * LINE);
      store(own + (IS_EVEN * block * PITCH / CHUNK * ROWS + piece % OWN_ROWS / 2 * 64 + piece % 2 * 8) * LINE,
            words);
    }
  }

  template <int, int START, int BLOCK_WIDTH> INLINE void show(const Units& y) const {
    if (share.is_within(piece, BLOCK_WIDTH))
      store_once(share.output(piece, false) + START, pack(real_part<BLOCK_WIDTH>(y)));
  }

  INLINE void keep(int slot, const Packed& words) const {
    store_once(share.in_tape(share.chain.tape, piece, false, slot), words);
  }
  INLINE void save(int slot, const Units& a) const { keep(slot, pack_finite(a)); }
  INLINE void save_bounded(int slot, const Units& a) const { keep(slot, pack_as_float16(a)); }
  INLINE void save_operand(int slot, const Units& a) const { keep(slot, pack(a)); }

  INLINE void save_wide(int slot, const Units& a) const {
    EACH(half, 2) keep(slot + half, pack_bits(a, half));
  }

  template <int BLOCK_WIDTH> INLINE void store_gradient(const Step& step, int slot, const Units& a) const {
    Real* const target = share.in_tape(share.chain.dslots, piece, step.is_after, slot);
    const Packed words = pack(real_part<BLOCK_WIDTH>(a));
    ON_TAPE ? store(target, words) : store_once(target, words);
  }

  INLINE void add_gradient(int number, const Units& a) const {
    if (!DENSE || share.sequence(piece) < args.batch.sequences) gradients[number] = gradients[number] + a;
  }
};

template <int N> INLINE void clear(Blocks<N>& blocks) {
  EACH(block, N) blocks[block] = 0;
}

// It runs once, so it is not unrolled.
INLINE void first_iteration(const Share& share) {
  share.await_vectors();
#pragma unroll 1
  for (int piece = 0; piece < PIECES; piece++) {
    Inputs inputs;
    Blocks<GRADIENT_VECTORS> gradients;
    clear(inputs.carried), clear(gradients);
    share.fetch(piece, inputs);
    share.for_state(piece, [&](int block, int u, int state, Index at) {
      inputs.carried[block][u] = share.args.states.read(state, at);
    });
    Piece<true> io{share, piece, inputs, nullptr, gradients};
    Cell::iterate(io, inputs.carried);
    share.park(piece, inputs.carried);
    share.add_to_partials(piece, gradients);
  }
}

INLINE void later_iteration(const Share& share, Multiplier& multiplier) {
#if NVRTC_VERSION == 1208
  Sums sums = {};  // or its assembler runs the MMAs one at a time
#else
  Sums sums;
#endif
  Inputs inputs[AHEAD];
  Blocks<GRADIENT_VECTORS> gradients;
  const auto fetch = [&](int piece) {
    share.take_up(piece, inputs[piece % AHEAD].carried, IDLE);
    share.fetch(piece, inputs[piece % AHEAD]);
  };
  share.prefetch();
  multiplier.await_turn();
  constexpr bool X_IS_APART = INPUTS && BOTH_BLOCKS < BLOCKS;
  if constexpr (X_IS_APART) multiplier.multiply<true>(sums, 0, X_CHUNKS);
  // The operand's first chunk shows that the row tile's last iteration has parked what it carries.
  multiplier.multiply(sums, X_IS_APART * X_CHUNKS, X_CHUNKS + 1);
  EACH(piece, AHEAD) fetch(piece);
  multiplier.multiply(sums, X_CHUNKS + 1, CHUNKS);
  multiplier.pass_turn();
  multiplier.finish(sums);
  share.await_vectors();
  EACH(piece, PIECES) {
    if (piece % OWN_ROWS == 0) clear(gradients);
    Inputs& own = inputs[piece % AHEAD];
    Piece<false> io{share, piece, own, sums[piece % OWN_ROWS / 2], gradients};
    Cell::iterate(io, own.carried);
    share.park(piece, own.carried);
    if (piece + AHEAD < PIECES) fetch(piece + AHEAD);
    if (piece % OWN_ROWS == OWN_ROWS - 1) share.add_to_partials(piece, gradients);
  }
}

INLINE void store_last_states(const Share& share) {
  const Arguments& args = share.args;
#pragma unroll 1
  for (int piece = 0; piece < PIECES; piece++) {
    Blocks<CARRIED> carried;
    share.take_up(piece, carried, 0);
    share.for_state(piece, [&](int block, int u, int state, Index at) {
      args.states.write(
          state, at,
          BACKWARD && args.states.is_cut(args.batch, 0, share.sequence(piece)) ? 0 : carried[block][u]);
    });
  }
}
