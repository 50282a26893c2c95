// How the recurrent GEMM is cut up. `Tiling` in plan/tiling.py chooses the settings and explains them.
//
// The GEMM takes OPERAND_BLOCKS blocks of units to BLOCKS of accumulators: 1 to 4 in an LSTM, and 4 to 1
// backward.
#pragma once

#include "persistent/arguments.cuh"

enum class Route { block, cluster, l2 };
constexpr Route ROUTE = Route::SET_ROUTE;
constexpr int GROUP_BLOCKS = SET_GROUP_BLOCKS, UNITS = SET_UNITS, SPLIT_K = SET_SPLIT_K,
              TILE_SEQUENCES = SET_TILE_SEQUENCES;
constexpr int WARPS_M = SET_WARPS_M, WARPS_K = SET_WARPS_K, ROW_LANES = SET_ROW_LANES;
constexpr int REGISTER_CHUNKS = SET_REGISTER_CHUNKS, SHARED_CHUNKS = SET_SHARED_CHUNKS;
constexpr int WINDOW = SET_WINDOW, STAGES = SET_STAGES, RING_SLOTS = SET_RING_SLOTS;
constexpr bool INTERLEAVED = SET_INTERLEAVED;

constexpr int CELL_WARPS = SET_CELL_WARPS;
constexpr bool SPECIALISED = CELL_WARPS > 0;

constexpr int OWNERS = TILE_SEQUENCES * ROW_LANES;  // the threads that have units
constexpr int MMA_THREADS = LOOP_GEMMS ? 32 * WARPS_M * WARPS_K : ceil_div(OWNERS, 32) * 32;
constexpr int BLOCK_THREADS = 32 * CELL_WARPS + MMA_THREADS;
constexpr int CELL_TEAM = SPECIALISED ? 32 * CELL_WARPS : MMA_THREADS;  // that could run the cell
// The warps that run the cell. A second GEMM inside it needs them all.
constexpr int CELL_THREADS = LOOP_GEMMS > 1 ? MMA_THREADS : ceil_div(OWNERS, 32) * 32;
constexpr int CLUSTER = ROUTE == Route::cluster ? GROUP_BLOCKS : SPLIT_K;
constexpr int SENDERS = GROUP_BLOCKS / SPLIT_K;  // the blocks whose operand one block multiplies

// Both axes of a block's part of the matrix run by owning rank, then block, then unit.
constexpr int OWN_ACCUMULATORS = BLOCKS * UNITS, BLOCK_ACCUMULATORS = SPLIT_K * OWN_ACCUMULATORS;
constexpr int OWN_WORDS = OPERAND_BLOCKS * UNITS / PER_WORD, BLOCK_WORDS = SENDERS * OWN_WORDS;

// A warp holds M_TILES tiles of 16 accumulators by CHUNKS chunks. A chunk is two mma deep: 16 bytes for each
// lane.
constexpr int CHUNK_WORDS = 16;
constexpr int M_TILES = ceil_div(BLOCK_ACCUMULATORS, 16 * WARPS_M), N_TILES = TILE_SEQUENCES / 8;
constexpr int CHUNKS = ceil_div(BLOCK_WORDS, CHUNK_WORDS* WARPS_K), BLOCK_CHUNKS = CHUNKS * WARPS_K;
// The matrix of x follows the recurrent one.
constexpr int X_CHUNKS = FEEDS_INSIDE * ceil_div(INPUTS, PER_WORD * CHUNK_WORDS * WARPS_K);
constexpr int MATRIX_CHUNKS = CHUNKS + X_CHUNKS;
constexpr bool STREAMED = LOOP_GEMMS && REGISTER_CHUNKS + SHARED_CHUNKS < MATRIX_CHUNKS;

// The matrix's rows are dealt out so that a lane ends up with SPAN neighbouring accumulators.
constexpr int SPAN = M_TILES % 2 ? 2 : 4;

// The first of the two accumulators that a lane gets from one of its warp's tiles.
INLINE int first_accumulator(int warp_m, int tile, int lane) {
  const int within = tile % (SPAN / 2);
  return (warp_m * M_TILES + tile - within) * 16 + lane / 4 * SPAN + 2 * within;
}

INLINE int tile_count(const Arguments& args) { return ceil_div(args.batch.sequences, TILE_SEQUENCES); }

static_assert(UNITS % 8 == 0 && TILE_SEQUENCES % 8 == 0 && GROUP_BLOCKS * UNITS >= HIDDEN &&
              GROUP_BLOCKS % SPLIT_K == 0);
static_assert(ROW_LANES * WIDTH >= UNITS && OWNERS <= CELL_TEAM && (!SPECIALISED || LOOP_GEMMS == 1));
static_assert((WARPS_M - 1) * M_TILES * 16 < BLOCK_ACCUMULATORS,
              "nobody would wait for a warp that has no accumulators");
static_assert(ROUTE == Route::l2 || !INTERLEAVED);
static_assert(ROUTE == Route::l2 || !LOOP_GEMMS || (ROUTE == Route::block ? SENDERS : SPLIT_K) == 1);
static_assert(!INTERLEAVED || STAGES == 1);
static_assert(!INPUTS || (LOOP_GEMMS == 1 && !INTERLEAVED && !STREAMED && !WAVEFRONT));
static_assert(!FEEDS_INSIDE || SPLIT_K == 1);
static_assert(!STREAMED || REGISTER_CHUNKS == 0, "the loop over a streamed matrix is not unrolled");
