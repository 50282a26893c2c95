// How a step is cut into tiles, what the tiled loop is given, and in which order the tiles are taken.
// `cuprnn/backends/fused/plan/tiled.py` has the same sizes. N rows, B sequences, D directions.
#pragma once

// The parts of a tile's sums, by what is multiplied into them.
enum Part { X_ALONE, BOTH, OPERAND_ALONE };

#include "cell.cuh"
#include "hash.cuh"
#include "hopper.cuh"
#include "states.cuh"

constexpr bool MASK = SET_MASK, RESTART = SET_RESTART, FLAGS = MASK || RESTART;
constexpr bool DENSE = SET_DENSE;  // no sequence skips a step
constexpr int DIRECTIONS = SET_DIRECTIONS, OUTPUT_PITCH = ceil_div(OUTPUTS, 8) * 8;

// A team of warpgroups computes a tile. Teams take turns at the tensor cores, and run the cell in between.
constexpr int TEAMS = SET_TEAMS, TEAM_WARPS = 4 * SET_TEAM_GROUPS, TEAM_THREADS = 32 * TEAM_WARPS;
constexpr int THREADS = TEAMS * TEAM_THREADS + 128;
constexpr int STACK = SET_STACK;  // a warpgroup's MMAs of 64 rows
constexpr int ROWS = 16 * TEAM_WARPS * STACK, UNITS = SET_UNITS, COLUMNS = UNITS * BLOCKS;

// A thread has pieces of one row and WIDTH units. Four lanes side by side make a strip of the tile.
constexpr int STRIP = 4 * WIDTH, OWN_ROWS = 2 * STACK, PIECES = UNITS / STRIP * OWN_ROWS;

// A cluster's blocks take neighbouring tiles, and each fetches a part of what they share.
constexpr int DOWN = SET_DOWN, ACROSS = SET_ACROSS, CLUSTER = DOWN * ACROSS;
constexpr int COLUMN_GROUPS = ceil_div(PITCH, UNITS* ACROSS), COLUMN_TILES = COLUMN_GROUPS * ACROSS;

// The GEMM's depth is x, if the feeds are computed here, and then the operand. A chunk of it is one line.
constexpr int LINE = 128, CHUNK = LINE / sizeof(Real), PART = 16 / sizeof(Real);
// An operand that is also a gradient on the tape is read there, and each of its blocks starts a chunk.
constexpr int BLOCK_DEPTH = ON_TAPE ? ceil_div(PITCH, CHUNK) * CHUNK : PITCH;
constexpr int DEPTH = OPERAND_BLOCKS * BLOCK_DEPTH, OPERAND_CHUNKS = ceil_div(DEPTH, CHUNK);
constexpr int X_CHUNKS = ceil_div(INPUTS, CHUNK), CHUNKS = X_CHUNKS + OPERAND_CHUNKS;

struct Chain {
  Real* y;              // (N, D, OUTPUT_PITCH), from the direction on; backward: dy, or null
  Real* tape;           // (N, SLOTS, PITCH)
  Real* dslots;         // like `tape`, and maybe the same
  const char* derived;  // what is computed from the parameters before the loop
  const char* w;        // the matrix of the feeds, if they are computed here
};

struct Arguments {
  Batch batch;
  Noise noise;
  States states;
  Index reversed, layer;
  Index row_tiles;  // of ROWS sequences in one direction; a multiple of DOWN
  Index cached;     // sixteenths of the matrix that are to stay in L2
  const char* weights;
  const Real* x;      // (N, INPUTS)
  const Word* flags;  // (D, N) of `Flag`
  float* partials;    // (row_tiles · TEAM_WARPS, GRADIENT_VECTORS, PITCH) for each direction
  TensorMap* maps;    // (D,) of x, or of the tape
  Word* counters;     // (D, row_tiles, 32) the warps that have ended an iteration of each row tile
  float* vectors;     // (D, COLUMN_TILES, VECTORS, UNITS)
  char* matrix;       // (D, COLUMN_TILES, CHUNKS, COLUMNS, LINE)
  char* operands;     // (D, row_tiles, 2, OPERAND_CHUNKS, ROWS, LINE) unless they are ON_TAPE
  Words<4>* parked;   // (D, row_tiles, COLUMN_TILES, PIECES, CARRIED, WIDTH / 4, TEAM_THREADS)
  Chain chains[DIRECTIONS];
  Index sources[DIRECTIONS][SOURCES];  // for `Parameters`

  INLINE Parameters parameters_of(int direction) const {
    return {{weights, chains[direction].derived}, sources[direction]};
  }
};

// Where the rows of one step lie.
struct Rows {
  int time, first, count;
};

// An iteration of a tile. A row tile of `length` steps takes length + 1 iterations.
//
// The iterations of all steps form one list, which is dealt out to the clusters in turn. Each waits only for
// the earlier ones of its own row tile, so there is no barrier between steps and no SM is left over.
struct Iteration {
  const Arguments& args;
  int count = 0, place = block_index() / CLUSTER - block_count() / CLUSTER;
  int direction, row_tile, column, length;

  // Goes on to this block's next iteration, if there is one.
  INLINE bool advance() {
    const int places = int(args.row_tiles) / DOWN * DIRECTIONS * COLUMN_GROUPS,
              rank = block_index() % CLUSTER;
    do {
      for (place += block_count() / CLUSTER; place >= places; place -= places) count++;
      if (count > args.batch.steps) return false;
      row_tile = place / (DIRECTIONS * COLUMN_GROUPS) * DOWN;
      length = args.batch.length(row_tile * ROWS);
    } while (count > length);
    direction = place / COLUMN_GROUPS % DIRECTIONS;
    row_tile += rank / ACROSS, column = place % COLUMN_GROUPS * ACROSS + rank % ACROSS;
    return true;
  }

  INLINE int row_tile_number() const { return direction * int(args.row_tiles) + row_tile; }
  INLINE Word* counter() const { return args.counters + 32 * row_tile_number(); }

  // What the iteration with that count sends.
  INLINE char* operand(int sender) const {
    return args.operands + Index(2 * row_tile_number() + sender % 2) * (OPERAND_CHUNKS * ROWS * LINE);
  }

  // Of the step that the iteration ends, or of the one that it begins.
  INLINE Rows rows(bool is_after) const {
    const int taken = count - !is_after;
    const int time = (direction || args.reversed) != BACKWARD ? length - 1 - taken : taken;
    if (Word(taken) >= Word(length)) return {time, 0, 0};
    const int first = args.batch.first_row(time);
    return {time, first, args.batch.first_row(time + 1) - first};
  }
};

// Where element `k` of a line lies in its tile, in bytes.
INLINE int swizzled(int line, int k) { return line * LINE + (k * int(sizeof(Real)) ^ line % 8 * 16); }
