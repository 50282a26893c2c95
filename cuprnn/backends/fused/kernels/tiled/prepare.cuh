// The kernel that runs before the loop: it lays out the parameters tile by tile, and clears the counters.
#pragma once

#include "tiled/tiles.cuh"

constexpr int PREPARE_THREADS = 256;

// 16 bytes of the line that makes column `n` of a tile's sums.
INLINE Words<4> matrix_part(const Arguments& args, int direction, int column, int chunk, int n, int part) {
  constexpr int PAIRS = WIDTH / 2;
  const int block = block_at(n / UNITS);
  const int unit = column * UNITS + n % UNITS / STRIP * STRIP + n % 8 / 2 * WIDTH + n / 8 % PAIRS * 2 + n % 2;
  const bool is_feed = chunk < X_CHUNKS;
  const int place = (is_feed ? chunk : chunk - X_CHUNKS) * CHUNK + part * PART,
            k = is_feed ? place : place % BLOCK_DEPTH;
  const MatrixBlock own = is_feed         ? feed_block(block)
                          : place < DEPTH ? matrix_block(block * OPERAND_BLOCKS + place / BLOCK_DEPTH)
                                          : MatrixBlock{};
  Words<4> words = {};
  if (unit >= own.width || k >= own.depth) return words;
  const char* const start =
      is_feed ? args.chains[direction].w : args.parameters_of(direction).start(own.source);
  const Real* const first = reinterpret_cast<const Real*>(start) + own.offset + Index(k) * own.k_stride +
                            Index(unit) * own.n_stride;
  if (HALF && own.k_stride == 1 && k + PART <= own.depth && reinterpret_cast<Index>(first) % 16 == 0)
    return load<Words<4>>(first);
  float values[PART];
  EACH(i, PART) values[i] = k + i < own.depth ? widen(first[Index(i) * own.k_stride]) : 0;
  EACH(w, 4) words[w] = as_factor(pack_word(values + w * PER_WORD));
  return words;
}

KERNEL(prepare, PREPARE_THREADS, Arguments) {
  admit_next_kernel();
  const auto spread = [](Index count, auto work) {
    for (Index i = block_index() * PREPARE_THREADS + thread_index(); i < count;
         i += block_count() * PREPARE_THREADS)
      work(i);
  };
  spread(Index(DIRECTIONS * COLUMN_TILES) * CHUNKS * COLUMNS * 8, [&](Index i) {
    // Backward reads the matrix across its rows, so there neighbouring threads take neighbouring columns.
    const int tile = i / (8 * COLUMNS), within = i % (8 * COLUMNS), column = tile / CHUNKS;
    const int n = BACKWARD ? within / 2 % COLUMNS : within / 8,
              part = BACKWARD ? within / (2 * COLUMNS) * 2 + within % 2 : within % 8;
    store(args.matrix + Index(tile) * COLUMNS * LINE + swizzled(n, part * PART),
          matrix_part(args, column / COLUMN_TILES, column % COLUMN_TILES, tile % CHUNKS, n, part));
  });
  if constexpr (VECTORS > 0)
    spread(DIRECTIONS * COLUMN_TILES * VECTORS * UNITS, [&](int i) {
      const int column = i / (VECTORS * UNITS);
      args.vectors[i] = Cell::vector(args.parameters_of(column / COLUMN_TILES), i / UNITS % VECTORS,
                                     column % COLUMN_TILES * UNITS + i % UNITS);
    });
  const Index row_tiles = DIRECTIONS * args.row_tiles;
  spread(row_tiles, [&](Index i) { args.counters[32 * i] = 0; });
  spread(row_tiles * TEAM_WARPS * GRADIENT_VECTORS * PITCH, [&](Index i) { args.partials[i] = 0; });
  // Nobody ever sends the padding of an operand's last chunk.
  spread((DEPTH % CHUNK != 0) * row_tiles * 2 * ROWS * 8, [&](Index i) {
    store(args.operands + ((i / (8 * ROWS) + 1) * OPERAND_CHUNKS - 1) * ROWS * LINE + i % (8 * ROWS) * 16,
          Words<4>{});
  });
  if constexpr (INPUTS > 0 || ON_TAPE)
    spread(DIRECTIONS, [&](int direction) {
      const int rows = at_least(1, args.batch.first_row(args.batch.steps));
      if constexpr (ON_TAPE)
        args.maps[direction].describe<ROWS / ACROSS>(args.chains[direction].dslots, rows, SLOTS, PITCH);
      else args.maps[direction].describe<ROWS / ACROSS>(args.x, rows, 1, INPUTS);
    });
}
