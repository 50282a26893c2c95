// One step of one layer for larger batches, in a half type or TF32. A block takes 16 sequences and 8 units,
// and its warps share the depth. The cell's only recurrent GEMM, if it has one, is of h.
#include "step.cuh"

constexpr int SEQUENCES = 16, UNITS = 8, WARPS = THREADS / 32;
constexpr int PART = 16 / sizeof(Real), CHUNK = 4 * PART;  // of the depth: a lane's, and a warp's

struct Shared {
  Units sums[FEEDS + ACCUMULATOR_BLOCKS][WARPS][SEQUENCES * UNITS / WIDTH];
};

// Elements `first` and on of a line of a factor.
INLINE Words<4> part_of(const Real* line /* (depth,) */, int stride, int first, int depth, bool is_vector) {
  Words<4> words = {};
  if (is_vector) {
    if (first < depth) words = load<Words<4>>(line + first);
  } else {
    float values[PART];
    EACH(i, PART) values[i] = first + i < depth ? widen(line[Index(first + i) * stride]) : 0;
    EACH(w, 4) words[w] = pack_word(values + w * PER_WORD);
  }
  EACH(w, 4) words[w] = as_factor(words[w]);
  return words;
}

template <bool IS_FIRST> struct TileIo : StepIo<IS_FIRST> {
  Shared& shared;

  // Sums FIRST and on, for the tile that starts at this sequence and unit. `part(i)` gives each one's matrix.
  // Both factors take the depth in the same shuffled order, so each lane can load 16 bytes at once.
  template <bool IS_ALIGNED, int FIRST, int COUNT, class Source, class Part>
  INLINE void multiply(Source source, Part part, const Real* rows /* (·, depth) */) {
    const int lane = thread_index() % 32, warp = thread_index() / 32;
    const int last_row = at_most(SEQUENCES, int(this->args.sequences) - this->sequence) - 1;
    int depth = 0;  // that of all which have any
    EACH(i, COUNT) depth = at_least(depth, part(i).depth);
    const bool rows_are_vectors = IS_ALIGNED && depth % PART == 0;
    float sums[at_least(1, COUNT)][4] = {};
#pragma unroll(IS_ALIGNED ? at_least(1, 16 / at_least(4, COUNT)) : 1)  // its loads are under way together
    for (int start = 0; start < (rows ? depth : 0); start += WARPS * CHUNK) {
      const int first = start + warp * CHUNK + lane % 4 * PART;
      Words<4> lines[2];
      EACH(low, 2)
        lines[low] =
            part_of(rows + at_most(last_row, 8 * low + lane / 4) * depth, 1, first, depth, rows_are_vectors);
      EACH(i, COUNT) {
        const MatrixBlock block = part(i);
        if (!block.depth) continue;
        const bool is_vector =
            rows_are_vectors && block.k_stride == 1 && (block.n_stride | block.offset) % PART == 0;
        const Real* const column = reinterpret_cast<const Real*>(source(i)) + block.offset +
                                   Index(at_most(block.width - 1, this->unit + lane / 4)) * block.n_stride;
        const Words<4> b = part_of(column, block.k_stride, first, depth, is_vector);
        EACH(half, 2) {
          const Words<4> a = {lines[0][2 * half], lines[1][2 * half], lines[0][2 * half + 1],
                              lines[1][2 * half + 1]};
          mma(sums[i], a, b[2 * half], b[2 * half + 1]);
        }
      }
    }
    EACH(i, COUNT)
      EACH(low, 2)
        shared.sums[FIRST + i][warp][32 * low + lane] =
            for_units([&](int u) { return sums[i][2 * low + u]; });
  }

  template <bool IS_ALIGNED> INLINE void multiply_all() {
    multiply<IS_ALIGNED, 0, FEEDS>([&](int slot) { return this->feed_matrix(slot); }, this->feed, this->x());
    const auto source = [&](int block) { return this->parameters.start(matrix_block(block).source); };
    multiply<IS_ALIGNED, FEEDS, GEMMS * ACCUMULATOR_BLOCKS>(source, matrix_block, this->old_h());
  }

  INLINE Units total(int number) const {
    Units sum = 0;
    EACH(warp, WARPS) sum = sum + shared.sums[number][warp][thread_index()];
    return sum;
  }

  INLINE Units staged(int number) const {
    const int slot = staged_block(number).slot;
    return this->feed(slot).depth ? total(slot) : this->part_of_x(this->feed(slot));
  }

  INLINE void send(const Operand&) const {}

  INLINE Product receive() const {
    Product product;
    EACH(block, ACCUMULATOR_BLOCKS) product[block] = total(FEEDS + block);
    return product;
  }
};

template <bool IS_FIRST> INLINE void run(const Arguments& args) {
  constexpr int COLUMNS = ceil_div(HIDDEN, UNITS), ROW_LANES = UNITS / WIDTH;
  const int layer = args.first_layer, sequence = block_index() / COLUMNS * SEQUENCES,
            unit = block_index() % COLUMNS * UNITS;
  TileIo<IS_FIRST> tile{{args, layer, sequence, unit}, shared_memory<Shared>()};
  if (args.is_aligned) tile.template multiply_all<true>();
  else tile.template multiply_all<false>();
  sync_block();
  if (thread_index() >= SEQUENCES * ROW_LANES) return;
  const int own = sequence + thread_index() / ROW_LANES;
  TileIo<IS_FIRST> io{
      {args, layer, own, unit + thread_index() % ROW_LANES * WIDTH, own < args.sequences, true}, tile.shared};
  io.run(io);
}

KERNEL(step, THREADS, Arguments) {
  admit_next_kernel();
  args.first_layer ? run<false>(args) : run<true>(args);
}

static_assert(WIDTH == 2, "as an MMA deals out its sums");
