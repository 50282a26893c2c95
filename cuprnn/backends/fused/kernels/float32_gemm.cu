// GEMMs with float32's accuracy on the tensor cores of sm_80, for which cuBLAS has no such mode.
#include "gemm/jobs.cuh"

constexpr int THREADS = 256, TILE = 128, STAGES = 3;
static_assert(CORRECTED && ROWS == TILE);

// TILE by DEPTH of an operand in shared memory. Its columns are shuffled, so that `read` meets no bank
// conflict.
template <bool ALONG_K> struct Panel {
  Words<4> pieces[ALONG_K ? TILE : DEPTH][(ALONG_K ? DEPTH : TILE) / 4];

  INLINE Words<4>& at(int row, int column) {
    return pieces[row][column ^ (ALONG_K ? row & 4 : row >> 1 & 6)];
  }

  template <bool OF_A> INLINE void start_copy(const Loader& loader) {
    const Word thread = opaque(thread_index());  // what follows is cheaper to redo than to keep
    loader.start_copy<OF_A, THREADS>(thread, [&](int row, int column) -> auto& { return at(row, column); });
  }

  // Lane 4r + q gets words[i][j] at place `first` + 4r + i and depth `k` + 4q + j. Both operands
  // shuffle k alike, so the sum is the same.
  INLINE void read(int first, int k, Word (&words)[4][4]) {
    const int r = thread_index() % 32 / 4, q = thread_index() % 4;
    EACH(outer, 4) {
      const Words<4> piece =
          ALONG_K ? at(first + 4 * r + outer, k / 4 + q) : at(k + 4 * q + outer, first / 4 + r);
      EACH(inner, 4) (ALONG_K ? words[outer][inner] : words[inner][outer]) = piece[inner];
    }
  }
};

struct Stage {
  Panel<A_ALONG_K> a;
  Panel<B_ALONG_K> b;
};

static_assert(sizeof(Stage[STAGES]) <= SET_SHARED_BYTES);

// A warp's 64 by 32 of a tile.
struct WarpAccumulators {
  float totals[4][4][4] = {};

  static INLINE int first_row(int thread) { return thread / 32 % 2 * 64; }
  static INLINE int first_column(int thread) { return thread / 64 * 32; }

  // Tensor cores round their sums towards zero. So each stage starts afresh, and is added up out here.
  INLINE void add(Stage& stage) {
    const int m = first_row(thread_index()), n = first_column(thread_index());
    float sums[4][4][4] = {};
    EACH(sixteen, DEPTH / 16) {
      Word a[2][4][4], b[4][4];
      EACH(half, 2) stage.a.read(m + 32 * half, 16 * sixteen, a[half]);
      stage.b.read(n, 16 * sixteen, b);
      EACH(eight, 2)
        EACH(down, 4) {
          Words<4> fragment;
          EACH(i, 4) fragment[i] = a[down / 2][down % 2 * 2 + i % 2][2 * eight + i / 2];
          mma_float32<PlainSplit>(sums[down], sums[down], split<PlainSplit, true>(fragment),
                                  [&](int across, int i) { return b[across][2 * eight + i]; });
        }
    }
    EACH(down, 4)
      EACH(across, 4)
        EACH(i, 4) totals[down][across][i] += sums[down][across][i];
  }

  // Calls `use(row, column, values)` for the lane's share of the tile, and starts again from zero.
  template <class Use> INLINE void drain(Use use) {
    const Word thread = opaque(thread_index());  // what follows is not to be kept in registers
    const int m = first_row(thread), n = first_column(thread), r = thread % 32 / 4, q = thread % 4;
    EACH(down, 4)
      EACH(i, 4) {
        Floats values;
        EACH(across, 4) values[across] = totals[down][across][i], totals[down][across][i] = 0;
        use(m + down / 2 * 32 + 4 * r + down % 2 * 2 + i / 2, n + 8 * q + i % 2 * 4, values);
      }
  }
};

KERNEL(multiply, THREADS, Arguments) {
  auto& stages = shared_memory<Stage[STAGES]>();
  Loader loader{args};
  const auto load_next = [&](Stage& stage) {
    if (loader.has_more())
      stage.a.start_copy<true>(loader), stage.b.start_copy<false>(loader), loader.advance();
    end_copies();
  };
  for (int i = 0; i < STAGES - 1; i++) load_next(stages[i]);

  WarpAccumulators sums;
  int ready = 0;
  for (Word number = block_index(); number < loader.jobs; number += block_count()) {
    for (int left = Job(args, number).stages(); left; left--) {
      wait_for_copies<STAGES - 2>();
      sync_block();
      load_next(stages[ready ? ready - 1 : STAGES - 1]);
      sums.add(stages[ready]);
      ready = ready + 1 < STAGES ? ready + 1 : 0;
    }
    const Job job(args, opaque(number));  // not kept in registers meanwhile
    sums.drain(
        [&](int down, int across, const Floats& values) { store_sums(args, job, down, across, values); });
  }
}
