// One step for small batches. A warp takes WIDTH units of one sequence, and its lanes share the depth.
#include "step.cuh"

constexpr int SEQUENCE_WARPS = ceil_div(HIDDEN, WIDTH);

// This lane's share of some units' columns of a block, times `values`.
INLINE Units lane_product(const char* source, const MatrixBlock& block, int unit,
                          const Real* values /* (depth,) */) {
  Units sums = 0;
  if (!block.width || !values) return sums;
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

INLINE Units over_lanes(Units sums) {
  EACH(level, 5)
    EACH(u, WIDTH) sums[u] += shuffle_xor(sums[u], 1 << level);
  return sums;
}

template <bool IS_FIRST> struct WarpIo : StepIo<IS_FIRST> {
  int& turn;
  const Real* operand = nullptr;  // (OPERAND_BLOCKS, PITCH)

  INLINE Units staged(int number) const {
    const int slot = staged_block(number).slot;
    const MatrixBlock block = this->feed(slot);
    if (!block.depth) return this->part_of_x(block);
    return over_lanes(
        lane_product(this->feed_matrix(slot), block, this->unit, this->busy ? this->x() : nullptr));
  }

  template <int ROUND = 0> INLINE void send(const Operand& blocks) {
    if (OPERAND_IS_H && !this->has_begun) return void(operand = this->old_h());
    const Arguments& args = this->args;
    Real* const target =
        args.operands + ((turn++ & 1) * args.sequences + this->sequence) * OPERAND_BLOCKS * PITCH;
    EACH(block, OPERAND_BLOCKS)
      EACH(u, WIDTH)
        if (round_of(operand_block(block).gemm) == ROUND && this->writes(u, HIDDEN))
          assign(target[block * PITCH + this->unit + u], blocks[block][u]);
    sync_blocks(args.arrivals, block_count());
    operand = target;
  }

  template <int ROUND = 0> INLINE Product receive() const {
    const auto is_own = [](int block) { return round_of(accumulator_block(block).gemm) == ROUND; };
    Product product;
    EACH(block, ACCUMULATOR_BLOCKS) {
      product[block] = 0;
      EACH(k, is_own(block) ? OPERAND_BLOCKS : 0) {
        const MatrixBlock part = matrix_block(block * OPERAND_BLOCKS + k);
        const Real* const values = this->busy && operand ? operand + k * PITCH : nullptr;
        product[block] =
            product[block] + lane_product(this->parameters.start(part.source), part, this->unit, values);
      }
    }
    EACH(block, ACCUMULATOR_BLOCKS)
      if (is_own(block)) product[block] = over_lanes(product[block]);
    return product;
  }
};

template <bool IS_FIRST>
INLINE void run(const Arguments& args, int layer, int sequence, int unit, bool busy, int& turn) {
  WarpIo<IS_FIRST> io{{args, layer, sequence, unit, busy, thread_index() % 32 == 0}, turn};
  io.run(io);
}

KERNEL(step, THREADS, Arguments) {
  admit_next_kernel();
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
      if (layer) run<false>(args, layer, first + place, unit, busy, turn);
      else run<true>(args, layer, first + place, unit, busy, turn);
    }
    if (args.in_place && (layer == 0 || layer + 1 < args.layers)) sync_blocks(args.arrivals, block_count());
  }
  for (Index i = thread; i < layer_size; i += threads) h[i] = args.spare[i];
}
