// One step of inference without a GEMM library, for small batches. A warp takes WIDTH units of one sequence,
// and reads the weights where they lie.
#include "cell.cuh"
#include "hash.cuh"
#include "states.cuh"

constexpr int THREADS = 128, MOST_LAYERS = SET_MOST_LAYERS;
constexpr int SEQUENCE_WARPS = ceil_div(HIDDEN, WIDTH);

struct Arguments {
  const Real* x;  // (B, I)
  Real* y;        // (B, OUTPUTS)
  Noise noise;
  States states;  // `first` and `last` are the same if `in_place`
  Index sequences, in_place;
  Index first_layer, end_layer, layers;  // those of this launch, and how many the stack has
  Real* spare;      // (L, B, OUTPUTS) if `in_place`: the first layer's new h, and the others' old h
  Real* operands;   // (2, B, OPERAND_BLOCKS, PITCH) for a GEMM of anything but h
  Index* arrivals;  // (1,) counts the blocks that ever reached a barrier
  const char* weights;
  Index sources[MOST_LAYERS][SOURCES];
  Index feed_offsets[MOST_LAYERS][FEEDS];  // of each feed's matrix in `weights`, in bytes
};

struct Step {
  INLINE bool exists() const { return true; }
};

// What the cell sees of one warp's work on one layer.
template <bool IS_FIRST> struct StepIo {
  const Arguments& args;
  const int layer, sequence, unit;
  const bool busy;  // idle warps still come to the barriers
  int& turn;
  const Parameters parameters = {{args.weights}, args.sources[layer]};
  const float zoneout = args.noise.zoneout;
  const Step before = {}, after = {};
  bool has_begun = false;
  const Real* operand = nullptr;  // (OPERAND_BLOCKS, PITCH)

  INLINE Index at(int level, int width = OUTPUTS) const {
    return (level * args.sequences + sequence) * width;
  }
  INLINE bool is_real(int u, int width) const { return busy && unit + u < width; }
  INLINE bool writes(int u, int width) const { return is_real(u, width) && thread_index() % 32 == 0; }

  // In place, a layer's h may be overwritten only once all have read it. This way that takes no barrier.
  INLINE const Real* old_h() const {
    const Real* const all =
        args.in_place && layer ? args.spare : static_cast<const Real*>(args.states.first[0]);
    return all ? all + at(layer) : nullptr;
  }

  INLINE Real* new_h(int level) const {
    return (args.in_place && !level ? args.spare : static_cast<Real*>(args.states.last[0])) + at(level);
  }

  // This lane's share of the units' columns of a block, times `values`.
  INLINE Units lane_product(const char* source, const MatrixBlock& block,
                            const Real* values /* (depth,) */) const {
    Units sums = 0;
    if (!busy || !block.width || !values) return sums;
    const int lane = thread_index() % 32;
    const Real* columns[WIDTH];
    EACH(u, WIDTH)
      columns[u] = row_of(reinterpret_cast<const Real*>(source) + block.offset + lane * block.k_stride,
                          at_most(block.width - 1, unit + u), block.n_stride);
#pragma unroll 6
    for (int first = 0; first < block.depth; first += 32) {
      if (block.depth % 32 && first + lane >= block.depth) continue;
      const float value = widen(values[first + lane]);
      EACH(u, WIDTH) sums[u] += widen(columns[u][first * block.k_stride]) * value;
    }
    return sums;
  }

  static INLINE Units over_lanes(Units sums) {
    EACH(level, 5)
      EACH(u, WIDTH) sums[u] += shuffle_xor(sums[u], 1 << level);
    return sums;
  }

  INLINE Units staged(int number) const {
    const int slot = staged_block(number).slot;
    const MatrixBlock block = IS_FIRST ? first_feed(slot) : later_feed(slot);
    const Real* const x = IS_FIRST ? args.x + Index(sequence) * INPUTS : new_h(layer - 1);
    if (block.depth) return over_lanes(lane_product(args.weights + args.feed_offsets[layer][slot], block, x));
    return for_units([&](int u) { return is_real(u, block.width) ? widen(x[block.offset + unit + u]) : 0; });
  }

  INLINE Units vector(int number) const {
    return for_units([&](int u) { return Cell::vector(parameters, number, unit + u); });
  }

  INLINE Units uniform(const Step&, int purpose, int first_column) const {
    const Word row = args.noise.of_row(args.noise.key(0, layer), 0, purpose, 0, sequence);
    return for_units([&](int u) { return Noise::uniform(row, first_column + unit + u); });
  }

  // A step takes two visits: the first only sends, and the second begins nothing.
  INLINE bool ends_step() const { return has_begun; }
  INLINE bool begins_step() const { return !has_begun; }
  template <int> INLINE Units real_part(const Units& a) const { return a; }
  template <int, int> INLINE void show(const Units&) const {}

  INLINE void send(const Operand& blocks) {
    if (OPERAND_IS_H && !has_begun) return void(operand = old_h());
    Real* const target = args.operands + ((turn++ & 1) * args.sequences + sequence) * OPERAND_BLOCKS * PITCH;
    EACH(block, OPERAND_BLOCKS)
      EACH(u, WIDTH)
        if (writes(u, HIDDEN)) assign(target[block * PITCH + unit + u], blocks[block][u]);
    sync_blocks(args.arrivals, block_count());
    operand = target;
  }

  INLINE Product receive() const {
    Product product;
    EACH(block, ACCUMULATOR_BLOCKS) {
      product[block] = 0;
      EACH(k, OPERAND_BLOCKS) {
        const MatrixBlock part = matrix_block(block * OPERAND_BLOCKS + k);
        product[block] = product[block] + lane_product(parameters.start(part.source), part,
                                                       operand ? operand + k * PITCH : operand);
      }
    }
    EACH(block, ACCUMULATOR_BLOCKS) product[block] = over_lanes(product[block]);
    return product;
  }

  INLINE Product gemm(const Operand& blocks) { return send(blocks), receive(); }

  INLINE void run() {
    Blocks<CARRIED> carried;
    EACH(block, STATE_BLOCKS) {
      const StateBlock own = state_block(block);
      carried[block] = for_units([&](int u) {
        if (!is_real(u, own.width)) return 0.0f;
        if (own.state) return args.states.read(own.state, at(layer, own.state_width) + own.start + unit + u);
        return old_h() ? widen(old_h()[own.start + unit + u]) : 0.0f;
      });
    }
    Cell::visit(*this, carried);
    has_begun = true;
    Cell::visit(*this, carried);
    sync_warp();  // every lane has read what one is about to overwrite
    EACH(block, STATE_BLOCKS) {
      const StateBlock own = state_block(block);
      EACH(u, WIDTH) {
        if (!writes(u, own.width)) continue;
        const int column = own.start + unit + u;
        if (own.state) args.states.write(own.state, at(layer, own.state_width) + column, carried[block][u]);
        else assign(new_h(layer)[column], carried[block][u]);
        if (!own.state && layer == args.layers - 1) assign(args.y[at(0) + column], carried[block][u]);
      }
    }
  }
};

KERNEL(step, THREADS, Arguments) {
  const int thread = block_index() * THREADS + thread_index(), threads = block_count() * THREADS;
  // A round takes whole sequences, since a second GEMM needs all of a sequence's units.
  const int together = threads / 32 / SEQUENCE_WARPS, place = thread / 32 / SEQUENCE_WARPS;
  const int unit = thread / 32 % SEQUENCE_WARPS * WIDTH;
  const Index layer_size = args.in_place * args.sequences * OUTPUTS;
  Real* const h = static_cast<Real*>(args.states.last[0]);
  for (Index i = layer_size + thread; i < args.layers * layer_size; i += threads) args.spare[i] = h[i];
  int turn = 0;
  for (int layer = args.first_layer; layer < args.end_layer; layer++) {
    for (int first = 0; first < args.sequences; first += together) {
      const bool busy = place < together && first + place < args.sequences;
      if (layer) StepIo<false>{args, layer, first + place, unit, busy, turn}.run();
      else StepIo<true>{args, layer, first + place, unit, busy, turn}.run();
    }
    if (args.in_place && (layer == 0 || layer + 1 < args.layers)) sync_blocks(args.arrivals, block_count());
  }
  for (Index i = thread; i < layer_size; i += threads) h[i] = args.spare[i];
}
