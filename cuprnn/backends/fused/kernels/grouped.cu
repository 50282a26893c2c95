// Several GEMMs in one launch, on matrices of any alignment, so that none needs a padded copy. It also adds
// up partial products: its own from split-K, and those of the persistent loop.
#include "fragments.cuh"

constexpr int TILE = SET_TILE, THREADS = 2 * TILE, STAGES = SET_STAGES, MOST_JOBS = SET_MOST_JOBS;
constexpr int DEPTH = 128 / sizeof(Real);                // of a stage
constexpr int M_TILES = TILE / 32, WARPS_N = TILE / 32;  // a warp has 16 · M_TILES rows and 32 columns

struct Matrix {
  char* first;                      // (members, directions, spans, rows, columns)
  Index strides[3];                 // of the first three axes, in bytes
  Index row_stride, column_stride;  // in elements; one of them is 1
};

// c (m, n) = a (m, k) · b (k, n). In a sum, a is k parts of floats, each (m, n padded to 4), and b is unused.
struct Job {
  Matrix a, b, c;
  Index m, n, k;
  Index part_bytes;  // from part to part: of c, or in a sum of a
  Index is_given;    // otherwise a is zeros, and is not read
  int counts[3];     // of members, directions and spans
  int terms;         // so many neighbours among those add up to one c
  int parts;         // the blocks that share the depth, or in a sum the threads
  int blocks, is_sum;
  int wide, scaled, adds;  // c is float; `scale` applies; c is added to
};

struct Arguments {
  Job jobs[MOST_JOBS];
  double scale;
};

using Floats = Vector<float, 4>;
constexpr int ALONG_PITCH = line_pitch(DEPTH, true), ACROSS_PITCH = line_pitch(TILE, false);
constexpr int FACTOR_BYTES = at_least(TILE * ALONG_PITCH, DEPTH* ACROSS_PITCH);

union alignas(16) Shared {
  char stages[STAGES][2][FACTOR_BYTES];
  float sums[TILE][TILE + 8];
  Floats shares[THREADS];
};
static_assert(sizeof(Shared) <= SET_SHARED_BYTES);

INLINE char* start_of(const Job& job, const Matrix& matrix, Word number) {
  const Word outer = number / job.counts[2];
  return matrix.first + outer / job.counts[1] * matrix.strides[0] + outer % job.counts[1] * matrix.strides[1] +
         number % job.counts[2] * matrix.strides[2];
}

// `first` is the first of `count` elements of a row of c.
template <class Value> INLINE void put_as(Value* first, const Job& job, int count, const Floats& values) {
  using Four = Vector<Value, 4>;
  if (count >= 4 && job.c.column_stride == 1 && Index(first) % sizeof(Four) == 0) {
    Four four = job.adds ? load<Four>(first) : Four{};
    EACH(i, 4) assign(four[i], widen(four[i]) + values[i]);
    return store(first, four);
  }
  EACH(i, 4) {
    Value* const own = first + i * job.c.column_stride;
    if (i < count) assign(*own, (job.adds ? widen(*own) : 0) + values[i]);
  }
}

INLINE void put(const Job& job, float scale, char* c /* (m, n) */, Index row, int column, Floats values) {
  const Index at = row * job.c.row_stride + column * job.c.column_stride;
  EACH(i, 4) values[i] *= scale;
  if (HALF && job.wide) put_as(reinterpret_cast<float*>(c) + at, job, job.n - column, values);
  else put_as(reinterpret_cast<Real*>(c) + at, job, job.n - column, values);
}

// Copies so many `lines` of so many `bytes`, and fills the rest of a stage with zeros.
template <int ALIGNMENT, bool ALONG>
INLINE void copy_lines(char* target, const char* source, Index stride, int lines, int bytes) {
  constexpr int BYTES = at_least(4, ALIGNMENT), LANES = (ALONG ? DEPTH : TILE) * sizeof(Real) / BYTES, SPACING = THREADS / LANES;
  constexpr int PITCH = ALONG ? ALONG_PITCH : ACROSS_PITCH, COUNT = (ALONG ? TILE : DEPTH) / SPACING;
  constexpr int AT_ONCE = at_most(8, COUNT);
  const Word thread = opaque(thread_index());  // or every alignment's addresses would stay in registers
  const int at = thread % LANES * BYTES, line = thread / LANES;
  const int present = at_most(BYTES, at_least(0, bytes - at));
  target += line * PITCH + at, source += line * stride + at, lines -= line;
#pragma unroll 1
  for (int first = 0; first < COUNT * SPACING; first += AT_ONCE * SPACING) {
    Half pairs[AT_ONCE][2];  // no asynchronous copy is so narrow
    EACH(i, AT_ONCE) {
      const int own = first + i * SPACING < lines ? present : 0;
      if constexpr (ALIGNMENT == 2) EACH(p, 2) pairs[i][p] = 2 * p < own ? load<Half>(source + 2 * p) : Half{};
      else copy_some_async<BYTES>(target + (first + i * SPACING) * PITCH, source, own);
      source += SPACING * stride;
    }
    if constexpr (ALIGNMENT == 2)
      EACH(i, AT_ONCE) store(target + (first + i * SPACING) * PITCH, word_of(pairs[i]));
  }
}

// A tile's share of a or of bᵀ.
struct Factor {
  const bool along;    // its lines run along the depth
  const Index stride;  // bytes from line to line
  const Index corner;  // bytes to the tile's first row
  const int rows;      // that the tile has

  INLINE Factor(bool along, Index row_stride, Index depth_stride, Index first_row, Index all_rows)
      : along(along),
        stride((along ? row_stride : depth_stride) * sizeof(Real)),
        corner(first_row * row_stride * sizeof(Real)),
        rows(at_most(TILE, all_rows - first_row)) {}

  template <bool ALONG> INLINE void copy_as(char* target, const char* source, int lines, int columns) const {
    const int low_bits = int(Index(source) | stride), bytes = columns * sizeof(Real);
    if (low_bits % 16 == 0) copy_lines<16, ALONG>(target, source, stride, lines, bytes);
    else if (low_bits % 8 == 0) copy_lines<8, ALONG>(target, source, stride, lines, bytes);
    else if (!HALF || low_bits % 4 == 0) copy_lines<4, ALONG>(target, source, stride, lines, bytes);
    else copy_lines<sizeof(Real), ALONG>(target, source, stride, lines, bytes);
  }

  // A stage that starts at depth `k`, and has `left` of it before it.
  INLINE void copy(char* target, const char* matrix, int k, int left) const {
    if (along) copy_as<true>(target, matrix + corner + k * sizeof(Real), rows, at_most(DEPTH, left));
    else copy_as<false>(target, matrix + corner + k * stride, left, rows);
  }
};

// A warp's share of a tile.
struct Sums {
  const int lane = thread_index() % 32, warp = thread_index() / 32;
  const int first_row = warp / WARPS_N * 16 * M_TILES, first_column = warp % WARPS_N * 32;
  float sums[M_TILES][4][4] = {};

  template <bool ALONG> static INLINE const char* at(const char* factor, int row, int k) {
    return factor + (ALONG ? row * ALONG_PITCH + k * sizeof(Real) : k * ACROSS_PITCH + row * sizeof(Real));
  }

  template <bool ALONG> static INLINE Words<4> fragment(const char* factor, int row, int k) {
    return fragment_at<ALONG>(at<ALONG>(factor, row, k), ALONG ? ALONG_PITCH : ACROSS_PITCH);
  }

  INLINE int row(int m, int i) const { return first_row + 16 * m + lane / 4 + i / 2 * 8; }
  INLINE int column(int n, int i) const { return first_column + 8 * n + lane % 4 * 2 + i % 2; }

  template <bool A_ALONG, bool B_ALONG> INLINE void add(const char* a, const char* b) {
    if constexpr (PRECISION == Precision::float32) {
#pragma unroll 4
      for (int k = 0; k < DEPTH; k++)
        EACH(m, M_TILES)
          EACH(n, 4)
            EACH(i, 4)
              sums[m][n][i] +=
                  load<float>(at<A_ALONG>(a, row(m, i), k)) * load<float>(at<B_ALONG>(b, column(n, i), k));
    } else {
      EACH(step, DEPTH / MMA_DEPTH) {
        Words<4> right[2];
        EACH(n, 2) right[n] = fragment<B_ALONG>(b, first_column + 16 * n, step * MMA_DEPTH);
        EACH(m, M_TILES) {
          const Words<4> left = fragment<A_ALONG>(a, first_row + 16 * m, step * MMA_DEPTH);
          EACH(n, 2) mma_pair(sums[m][2 * n], sums[m][2 * n + 1], left, right[n]);
        }
      }
    }
  }
};

INLINE void multiply(const Job& job, float scale, Word block, Shared& shared) {
  const Word across = ceil_div(job.n, TILE), tiles = (job.m + TILE - 1) / TILE * across;
  const Word tile = block % tiles, part = block / tiles % job.parts;
  const Word first_term = block / tiles / job.parts * job.terms;
  if (first_term >= job.counts[0] * job.counts[1] * job.counts[2]) return;
  const Index first_row = Index(tile / across) * TILE;
  const int first_column = tile % across * TILE;
  const Factor a(job.a.column_stride == 1, job.a.row_stride, job.a.column_stride, first_row, job.m);
  const Factor b(a.along && job.b.row_stride == 1, job.b.column_stride, job.b.row_stride, first_column, job.n);

  const int per_term = (job.k + DEPTH - 1) / DEPTH, all = job.is_given ? job.terms * per_term : 0;
  const int first = part * ceil_div(all, job.parts), count = at_most(ceil_div(all, job.parts), all - first);
  int term = first_term + first / per_term, k = first % per_term * DEPTH;
  const char *of_a = start_of(job, job.a, term), *of_b = start_of(job, job.b, term);
  Sums sums;
  const bool is_busy = sums.first_row < a.rows && sums.first_column < b.rows;
#pragma unroll 1
  for (int stage = 1 - STAGES; stage < count; stage++) {
    if (stage >= 0) wait_for_copies<STAGES - 2>(), sync_block();
    if (stage + STAGES - 1 < count) {
      auto& next = shared.stages[Word(stage + STAGES - 1) % STAGES];
      a.copy(next[0], of_a, k, job.k - k), b.copy(next[1], of_b, k, job.k - k);
      if ((k += DEPTH) >= job.k)
        k = 0, term++, of_a = start_of(job, job.a, term), of_b = start_of(job, job.b, term);
    }
    end_copies();
    if (stage < 0 || !is_busy) continue;
    const auto& own = shared.stages[Word(stage) % STAGES];
    if (b.along) sums.add<true, true>(own[0], own[1]);
    else if (a.along) sums.add<true, false>(own[0], own[1]);
    else sums.add<false, false>(own[0], own[1]);
  }

  // By way of shared memory, so that neighbouring threads write neighbours.
  sync_block();
  EACH(m, M_TILES)
    EACH(n, 4)
      EACH(i, 4) shared.sums[sums.row(m, i)][sums.column(n, i)] = sums.sums[m][n][i];
  sync_block();
  char* const c = start_of(job, job.c, first_term) + part * job.part_bytes;
  const int column = thread_index() % (TILE / 4) * 4;
#pragma unroll 2
  for (int row = thread_index() / (TILE / 4); row < a.rows && column < b.rows; row += 4 * THREADS / TILE)
    put(job, scale, c, first_row + row, first_column + column, load<Floats>(&shared.sums[row][column]));
}

// `parts` threads share four elements, and add their shares in a fixed order.
INLINE void add_up(const Job& job, float scale, Word block, Shared& shared) {
  const int width = THREADS / job.parts, lane = thread_index() / width;
  const Word across = ceil_div(job.n, 4), item = block * width + thread_index() % width;
  const Word column = item % across * 4, row = item / across % Word(job.m), number = item / across / Word(job.m) * job.terms;
  const bool exists = number < job.counts[0] * job.counts[1] * job.counts[2];
  const char* const first = start_of(job, job.a, number) + (row * job.a.row_stride + column) * sizeof(float);
  Floats total = {};
  const auto add = [&](const Floats& more) { EACH(i, 4) total[i] += more[i]; };
#pragma unroll 8
  for (int part = lane; part < (exists ? int(job.k) : 0); part += job.parts)
    add(load<Floats>(first + part * job.part_bytes));
  shared.shares[thread_index()] = total;
  sync_block();
  if (lane || !exists) return;
  for (int other = 1; other < job.parts; other++) add(shared.shares[other * width + thread_index()]);
  put(job, scale, start_of(job, job.c, number), row, column, total);
}

CROWDED_KERNEL(grouped, THREADS, TILE == 64 ? 3 : 2, Arguments) {
  int number = 0, block = block_index();
  while (block >= args.jobs[number].blocks) block -= args.jobs[number++].blocks;
  const Job& job = args.jobs[number];
  const float scale = job.scaled ? args.scale : 1;
  if (job.is_sum) add_up(job, scale, block, shared_memory<Shared>());
  else multiply(job, scale, block, shared_memory<Shared>());
}
