// One inference step of a whole stack in one launch, for `Stream`. A warp takes WIDTH units of one sequence.
#include "cell.cuh"

constexpr int THREADS = 128;
constexpr int INPUTS = SET_INPUTS;
constexpr int SEQUENCE_WARPS = ceil_div(HIDDEN, WIDTH);

struct Arguments {
  const Real* x;  // (B, I)
  Real* y;        // (B, H)
  Real* h;        // (L, B, H)
  float* c;       // (L, B, H)
  Real* spare;    // (L + 1, B, H) the first layer's new h, the others' old h, and a second product's operand
  Index* arrivals;      // (1,) counts the blocks that ever reached a barrier
  const Real* weights;  // the flat vector
  Index layers, sequences;
  Index first_weight_ih;       // its offset into `weights`; -1 if absent
  vectors::Places parameters;  // by layer
  float cell_clip;
};

// What the cell sees of one warp's work on one layer.
struct StepContext {
  const Arguments& args;
  const int layer, sequence, unit;
  const bool busy;  // idle warps still come to the barriers

  INLINE Index at(int depth) const { return (depth * args.sequences + sequence) * HIDDEN; }
  // A layer's h may be overwritten only once all have read it. This way that takes no barrier of its own.
  INLINE const Real* old_h(int depth) const { return (depth ? args.spare : args.h) + at(depth); }
  INLINE Real* new_h(int depth) const { return (depth ? args.h : args.spare) + at(depth); }
  INLINE bool is_real(int u) const { return busy && unit + u < HIDDEN; }
  INLINE Units after_dropout(const Units& h) const { return h; }
  INLINE Units clipped(const Units& c) const { return CELL_CLIP ? clip(c, args.cell_clip) : c; }
  template <class Value> INLINE Moments moments(const Value&) const;  // there is no layer norm here

  INLINE Units vector(int number) const {
    return vectors::load(args.weights, args.parameters, layer, number, unit,
                         [&](int u) { return is_real(u); });
  }

  INLINE Units read(const Real* row /* (H,) */) const {
    return for_units([&](int u) { return is_real(u) ? widen(row[unit + u]) : 0; });
  }

  INLINE void write(Real* row /* (H,) */, const Units& values) const {
    EACH(u, WIDTH)
      if (is_real(u) && thread_index() % 32 == 0) row[unit + u] = narrow(values[u]);
  }

  // This lane's share of the units' rows of the matrix at `offset`, times `operand`.
  template <int SIZE> INLINE Gates lane_product(Index offset, const Real* operand /* (SIZE,) */) const {
    Gates sums = {};
    if (!busy) return sums;
    const int lane = thread_index() % 32;
    const Real* rows[GATES][WIDTH];
    EACH(g, GATES)
      EACH(u, WIDTH)
        rows[g][u] = row_of(args.weights + offset + lane, g * HIDDEN + at_most(HIDDEN - 1, unit + u), SIZE);
#pragma unroll 6
    for (int first = 0; first < SIZE; first += 32) {
      if (SIZE % 32 && first + lane >= SIZE) continue;
      const float factor = widen(operand[first + lane]);
      EACH(g, GATES)
        EACH(u, WIDTH) sums[g][u] += widen(rows[g][u][first]) * factor;
    }
    return sums;
  }

  static INLINE Gates over_lanes(Gates sums) {
    EACH(level, 5)
      EACH(g, GATES)
        EACH(u, WIDTH) sums[g][u] += shuffle_xor(sums[g][u], 1 << level);
    return sums;
  }

  INLINE Gates recurrent_product(const Real* h /* (H,) */) const {
    return lane_product<HIDDEN>(args.parameters.of(vectors::WEIGHT_HH, layer), h);
  }

  INLINE Gates product(const Blocks<1>& operand) const {
    write(args.spare + at(args.layers), operand[0]);
    sync_grid(args.arrivals);
    return over_lanes(recurrent_product(args.spare + at(args.layers)));
  }

  INLINE void run() {
    State old = {read(old_h(layer)), 0};
    if constexpr (HAS_C)
      old.c = for_units([&](int u) { return is_real(u) ? args.c[at(layer) + unit + u] : 0; });
    Gates biases;
    EACH(g, GATES) biases[g] = vector(vectors::BIAS + g);

    const Index weight_ih =
        layer ? args.parameters.of(vectors::WEIGHT_HH, layer) - Index(GATES * HIDDEN) * HIDDEN
              : args.first_weight_ih;
    Gates input = {}, recurrent = recurrent_product(old_h(layer));
    if (layer) input = lane_product<HIDDEN>(weight_ih, new_h(layer - 1));
    else if (weight_ih >= 0) input = lane_product<INPUTS>(weight_ih, args.x + Index(sequence) * INPUTS);
    input = over_lanes(input), recurrent = over_lanes(recurrent);
    if (weight_ih < 0)
      EACH(g, GATES) input[g] = read(args.x + at(0));
    EACH(g, GATES) input[g] += biases[g];
    if constexpr (SEPARATE_GATE >= 0) recurrent[SEPARATE_GATE] += vector(vectors::SEPARATE_BIAS);

    Record record;
    const State next = Cell::forward(*this, input, recurrent, old, record);
    write(new_h(layer), next.h);
    if (layer == args.layers - 1) write(args.y + at(0), next.h);
    if constexpr (HAS_C)
      EACH(u, WIDTH)
        if (is_real(u) && thread_index() % 32 == 0) args.c[at(layer) + unit + u] = next.c[u];
  }
};

KERNEL(step, THREADS, Arguments) {
  const int thread = block_index() * THREADS + thread_index(), threads = block_count() * THREADS;
  // A round takes whole sequences, since a second product needs all of a sequence's units.
  const int together = threads / 32 / SEQUENCE_WARPS, place = thread / 32 / SEQUENCE_WARPS;
  const Index layer_size = args.sequences * HIDDEN;
  for (Index i = layer_size + thread; i < args.layers * layer_size; i += threads) args.spare[i] = args.h[i];
  for (int layer = 0; layer < args.layers; layer++) {
    for (int first = 0; first < args.sequences; first += together) {
      const bool busy = place < together && first + place < args.sequences;
      StepContext{args, layer, first + place, thread / 32 % SEQUENCE_WARPS * WIDTH, busy}.run();
    }
    if (layer == 0 || layer + 1 < args.layers) sync_grid(args.arrivals);
  }
  for (Index i = thread; i < layer_size; i += threads) args.h[i] = args.spare[i];
}
