// One stage of a layer's work outside its time loop, for all steps at once. Its GEMMs go to cuBLAS.
//
// `codegen/stores.py` writes its stores. Each is a struct that says how to compute and where to put one
// element: `value(io, i, j)` and `put(io, i, j, value)`. Its ROWS and COLUMNS are those that it
// reads, and its COPIES differ only in the `place`s of their matrices.
#include "batch.cuh"
#include "operations.cuh"

enum class Kind { map, row_sum, row_max, column_sum, column_max };

struct Place {
  int buffer;
  Index offset;
};

#include "generated.cuh"
// After the generated header, which gives it BUFFERS.
#include "buffers.cuh"

constexpr int THREADS = 256, PER_THREAD = SET_PER_THREAD, SUMMED_COLUMNS = 8;

struct Arguments {
  Buffers buffers;
  Index sizes[3];                     // rows, sequences, and rows of partial gradients
  Index first_direction, directions;  // of this launch
  Index blocks;                       // for each member and direction
  Index wide_gradients, accumulate;   // of dw
  double scale;
};

// The matrices of one copy of a store.
template <class Store> struct Io {
  const Arguments& args;
  const int direction;
  char* starts[Store::PLACES];
  Index offsets[Store::PLACES];

  INLINE Io(const Arguments& args, const BufferIo& buffers, int copy)
      : args(args), direction(buffers.direction) {
    EACH(n, Store::PLACES) {
      const Place own = Store::place(copy * Store::PLACES + n);
      starts[n] = buffers.start<char>(own.buffer), offsets[n] = own.offset;
    }
  }

  template <class Value> INLINE Value& element(int n, Index at) const {
    return (reinterpret_cast<Value*>(starts[n]) + offsets[n])[at];
  }

  INLINE Scalar flag(int n, Index row, Flag which) const { return (element<Word>(n, row) & which) != 0; }
  template <bool wide> INLINE Scalar read(int n, Index at) const {
    return widen(element<Element<wide>>(n, at));
  }

  template <bool wide> INLINE void write(int n, Index at, Scalar value, bool adds = false) const {
    assign(element<Element<wide>>(n, at), adds ? read<wide>(n, at) + value : value);
  }

  template <bool> INLINE void write_gradient(int n, Index at, Scalar value) const {
    if (HALF && args.wide_gradients) write<true>(n, at, Scalar(args.scale) * value, args.accumulate);
    else write<false>(n, at, Scalar(args.scale) * value, args.accumulate);
  }

  // The directions are launched in turn, and the second adds to the first.
  template <bool wide> INLINE void write_dx(int n, Index at, Scalar value) const {
    write<wide>(n, at, value, direction);
  }
};

template <int SIZE> INLINE Index size_of(const Arguments& args) {
  if constexpr (SIZE < 0) return args.sizes[-1 - SIZE];
  else return SIZE;
}

template <bool IS_MAX, class Value> INLINE Value combined(Value a, Value b) {
  return IS_MAX ? op::maximum(a, b) : a + b;
}

constexpr int lanes_for(int columns) {
  return columns > PER_THREAD ? at_most(32, 2 * lanes_for((columns + 1) / 2)) : 1;
}

// One block's share of one copy of a store, from its item `first` on.
template <class Store> struct Task {
  static constexpr Kind KIND = Store::KIND;
  static constexpr bool IS_MAP = KIND == Kind::map, OF_ROWS = KIND == Kind::row_sum || KIND == Kind::row_max;
  static constexpr bool IS_MAX = KIND == Kind::row_max || KIND == Kind::column_max;
  static constexpr int MAP_LANES = Store::COLUMNS < 0 ? 32 : lanes_for(Store::COLUMNS);
  static constexpr int ITEMS = IS_MAP ? THREADS / MAP_LANES : OF_ROWS ? THREADS / 32 : SUMMED_COLUMNS;

  const Arguments& args;
  const Index rows = size_of<Store::ROWS>(args), columns = size_of<Store::COLUMNS>(args);
  const Index strips = (columns + MAP_LANES * PER_THREAD - 1) / (MAP_LANES * PER_THREAD);

  INLINE Word count() const {
    return ((IS_MAP ? rows * strips : OF_ROWS ? rows : columns) + ITEMS - 1) / ITEMS;
  }

  INLINE void run(const Io<Store>& io, Index first) const {
    if constexpr (IS_MAP) map(io, first + thread_index() / MAP_LANES);
    else if constexpr (OF_ROWS) reduce_row(io, first + thread_index() / 32);
    else reduce_column(io, first + thread_index() % SUMMED_COLUMNS);
  }

  // MAP_LANES threads take a strip of a row.
  INLINE void map(const Io<Store>& io, Index strip) const {
    const Index row = strip / strips,
                first = strip % strips * MAP_LANES * PER_THREAD + thread_index() % MAP_LANES;
    const int left = row < rows ? at_most(MAP_LANES * PER_THREAD, columns - first) : 0;
    Scalar values[PER_THREAD];  // all loads start before the first store
    EACH(n, PER_THREAD) values[n] = n * MAP_LANES < left ? Store::value(io, row, first + n * MAP_LANES) : 0;
    EACH(n, PER_THREAD)
      if (n * MAP_LANES < left) Store::put(io, row, first + n * MAP_LANES, values[n]);
  }

  // A warp takes it.
  INLINE void reduce_row(const Io<Store>& io, Index row) const {
    if (row >= rows) return;
    Scalar total = IS_MAX ? -op::infinity() : 0;
#pragma unroll(PER_THREAD)
    for (int column = thread_index() % 32; column < columns; column += 32)
      total = combined<IS_MAX>(total, Store::value(io, row, column));
    EACH(level, 5) total = combined<IS_MAX>(total, shuffle_xor(total, 1 << level));
    if (thread_index() % 32 == 0) Store::put(io, row, 0, total);
  }

  // It may have millions of rows, so its sum is in double.
  INLINE void reduce_column(const Io<Store>& io, Index column) const {
    constexpr int LANES = THREADS / SUMMED_COLUMNS;
    static_assert(THREADS * sizeof(double) <= SET_SHARED_BYTES);
    double* const shares = shared_memory<double[THREADS]>() + thread_index();
    const int lane = thread_index() / SUMMED_COLUMNS;
    double total = IS_MAX ? -op::infinity() : 0;
#pragma unroll 1
    for (Index row = lane; row < rows && column < columns; row += PER_THREAD * LANES) {
      Scalar values[PER_THREAD];  // all loads start before the first is needed
      EACH(n, PER_THREAD)
        values[n] = Store::value(io, row + n * LANES < rows ? row + n * LANES : row, column);
      EACH(n, PER_THREAD)
        if (row + n * LANES < rows) total = combined<IS_MAX, double>(total, values[n]);
    }
    *shares = total;
    sync_block();
    if (lane == 0 && column < columns) {
#pragma unroll 8
      for (int other = 1; other < LANES; other++)
        total = combined<IS_MAX>(total, shares[other * SUMMED_COLUMNS]);
      Store::put(io, 0, column, total);
    }
    sync_block();
  }
};

CROWDED_KERNEL(outer, THREADS, 2, Arguments) {
  admit_next_kernel();
  const int blocks = args.blocks, block = block_index() % blocks;
  const int instance = block_index() / blocks, directions = args.directions;
  const BufferIo buffers = {args.buffers, instance / directions,
                            instance % directions + int(args.first_direction)};
  int first_block = 0;  // each store takes over where the one before it left off
  for_stores([&](auto store) {
    const Task<decltype(store)> task = {args};
    const Word each = task.count(), all = each * store.COPIES;
#pragma unroll 1
    for (Word number = block - first_block + (block < first_block) * blocks; number < all; number += blocks)
      task.run({args, buffers, int(number / each)}, Index(number % each) * task.ITEMS);
    first_block = (first_block + all) % blocks;
  });
}
