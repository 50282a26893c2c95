// c = or += scale · a·b with float32's accuracy, on the tensor cores. cuBLAS has no such mode for these GPUs.
#include "float32.cuh"

// Whether an operand is contiguous along the summed axis.
constexpr bool A_ALONG_K = SET_A_ALONG_K, B_ALONG_K = SET_B_ALONG_K;
constexpr int THREADS = 256, TILE = 128, DEPTH = 32, STAGES = 3;

using Floats = Vector<float, 4>;

struct Strides {
  Index pitch, matrix;  // multiples of 4
};

struct Arguments {
  Strides of_a, of_b, of_c;
  Index m, n, k, count;
  Index parts;  // split-K, where c alone has too few tiles for the GPU
  Index accumulate;
  double scale;
  const float* a;   // (count, m, k) or its transpose; 16-byte aligned, like the rest
  const float* b;   // (count, k, n) or its transpose
  float* c;         // (count, m, n)
  float* partials;  // (count, parts, m, n) if there is more than one part
};

// One tile of c over one part of k.
struct Job {
  int matrix, part, m, n, k, k_end;

  INLINE Job(const Arguments& args, Word number) {
    const Word across = (args.n + TILE - 1) / TILE, down = (args.m + TILE - 1) / TILE, rest = number / across;
    n = number % across * TILE, m = rest % down * TILE;
    part = rest / down % Word(args.parts), matrix = rest / down / Word(args.parts);
    const Word all = (args.k + DEPTH - 1) / DEPTH, each = (all + Word(args.parts) - 1) / Word(args.parts);
    const Index first = Index(part) * each * DEPTH, end = first + each * DEPTH;
    k = first < args.k ? first : args.k, k_end = end < args.k ? end : args.k;
  }

  // A part that is left without any depth multiplies zeros.
  INLINE int stages() const { return at_least(1, ceil_div(k_end - k, DEPTH)); }
};

// TILE by DEPTH of an operand in shared memory. Its columns are shuffled, so that `read` meets no bank
// conflict.
template <bool ALONG_K> struct Panel {
  static constexpr int COLUMNS = (ALONG_K ? DEPTH : TILE) / 4, ROWS = ALONG_K ? TILE : DEPTH;
  Words<4> pieces[ROWS][COLUMNS];

  INLINE Words<4>& at(int row, int column) {
    return pieces[row][column ^ (ALONG_K ? row & 4 : row >> 1 & 6)];
  }

  INLINE void start_copy(const float* source, const Strides& strides, const Job& job, int first, int size) {
    constexpr int STEP = THREADS / COLUMNS;
    const Word thread = opaque(thread_index());  // what follows is cheaper to redo than to keep
    const int row = thread / COLUMNS, column = thread % COLUMNS;
    const int source_row = (ALONG_K ? first : job.k) + row,
              source_column = (ALONG_K ? job.k : first) + 4 * column;
    const int rows_left =
        source_column < (ALONG_K ? job.k_end : size) ? (ALONG_K ? size : job.k_end) - source_row : 0;
    const float* const own =
        row_of(source + job.matrix * strides.matrix + source_column, source_row, int(strides.pitch));
    EACH(i, ROWS / STEP)
      copy_async<16>(&at(row + i * STEP, column), row_of(own, i * STEP, int(strides.pitch)),
                     i * STEP < rows_left);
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
          mma_float32<true>(sums[down], sums[down], fragment,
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

// The split makes NaN of an infinite or huge factor, so such an element is summed again the plain way.
INLINE float plain_sum(const Arguments& args, Index matrix, Index row, Index column) {
  const float* const a = args.a + matrix * args.of_a.matrix + row * (A_ALONG_K ? args.of_a.pitch : 1);
  const float* const b = args.b + matrix * args.of_b.matrix + column * (B_ALONG_K ? args.of_b.pitch : 1);
  float sum = 0;
#pragma unroll 1
  for (Index k = 0; k < args.k && sum == sum; k++)
    sum += a[A_ALONG_K ? k : k * args.of_a.pitch] * b[B_ALONG_K ? k : k * args.of_b.pitch];
  return sum;
}

INLINE void store_result(const Arguments& args, Index matrix, Index row, int column, Floats values) {
  EACH(i, 4)
    if (values[i] != values[i]) values[i] = plain_sum(args, matrix, row, column + i);
  float* const target = args.c + matrix * args.of_c.matrix + row * args.of_c.pitch + column;
  const Floats old = args.accumulate ? load<Floats>(target) : Floats{};
  EACH(i, 4) values[i] = old[i] + float(args.scale) * values[i];
  store(target, values);
}

// A block works through its jobs as one stream of stages, so that the next job loads while this one ends.
KERNEL(multiply, THREADS, Arguments) {
  auto& stages = shared_memory<Stage[STAGES]>();
  const Word jobs = args.count * args.parts * ((args.m + TILE - 1) / TILE) * ((args.n + TILE - 1) / TILE);
  Word loading_number = block_index();
  Job loading(args, loading_number);
  const auto load_next = [&](Stage& stage) {
    if (loading_number < jobs) {
      stage.a.start_copy(args.a, args.of_a, loading, loading.m, int(args.m));
      stage.b.start_copy(args.b, args.of_b, loading, loading.n, int(args.n));
      if ((loading.k += DEPTH) >= loading.k_end) loading = Job(args, loading_number += block_count());
    }
    end_copies();
  };
  for (int i = 0; i < STAGES - 1; i++) load_next(stages[i]);

  WarpAccumulators sums;
  int ready = 0;
  for (Word number = block_index(); number < jobs; number += block_count()) {
    for (int left = Job(args, number).stages(); left; left--) {
      wait_for_copies<STAGES - 2>();
      sync_block();
      load_next(stages[ready ? ready - 1 : STAGES - 1]);
      sums.add(stages[ready]);
      ready = ready + 1 < STAGES ? ready + 1 : 0;
    }
    const Job job(args, opaque(number));  // not kept in registers meanwhile
    sums.drain([&](int down, int across, const Floats& values) {
      const int row = job.m + down, column = job.n + across;
      if (row >= args.m || column >= args.n) return;
      if (args.parts == 1) store_result(args, job.matrix, row, column, values);
      else
        store(args.partials + ((job.matrix * args.parts + job.part) * args.m + row) * args.n + column,
              values);
    });
  }
}

// A thread takes four neighbours in c.
KERNEL(add_parts, THREADS, Arguments) {
  const Index first = 4 * (Index(block_index()) * THREADS + thread_index()), size = args.m * args.n;
  if (first >= args.count * size) return;
  const Index matrix = first / size, within = first % size;
  Floats total = {};
#pragma unroll 4
  for (int part = 0; part < args.parts; part++) {
    const Floats values = load<Floats>(args.partials + (matrix * args.parts + part) * size + within);
    EACH(i, 4) total[i] += values[i];
  }
  store_result(args, matrix, within / args.n, within % args.n, total);
}
