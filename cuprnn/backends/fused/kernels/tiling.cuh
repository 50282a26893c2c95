// How the recurrent product is cut up. `Tiling` in tiling.py chooses the settings and explains them.
//
// Forward, the product takes an operand of H to G·H sums; backward, it takes G·H to H.
#pragma once

#include "arguments.cuh"

enum class Route { block, cluster, l2 };
constexpr Route ROUTE = Route::SET_ROUTE;
constexpr int MEMBERS = SET_MEMBERS, UNITS = SET_UNITS, SPLIT = SET_SPLIT, ROWS = SET_ROWS;
constexpr int WARPS_M = SET_WARPS_M, WARPS_K = SET_WARPS_K, ROW_LANES = SET_ROW_LANES;
constexpr int REGISTER_CHUNKS = SET_REGISTER_CHUNKS, SHARED_CHUNKS = SET_SHARED_CHUNKS;
constexpr int WINDOW = SET_WINDOW, STAGES = SET_STAGES, RING_SLOTS = SET_RING_SLOTS;
constexpr bool INTERLEAVED = SET_INTERLEAVED;

constexpr int CELL_WARPS = SET_CELL_WARPS;
constexpr bool APART = CELL_WARPS > 0;

constexpr int THREADS = 32 * WARPS_M * WARPS_K;  // that multiply
constexpr int BLOCK_THREADS = 32 * CELL_WARPS + THREADS;
constexpr int CELL_TEAM = APART ? 32 * CELL_WARPS : THREADS;  // that could run the cell
constexpr int OWNERS = ROWS * ROW_LANES;                      // the threads that have units
// The warps that run the cell. A second product inside it needs them all.
constexpr int CELL_THREADS = PRODUCTS > 1 ? THREADS : ceil_div(OWNERS, 32) * 32;
constexpr int CLUSTER = ROUTE == Route::cluster ? MEMBERS : SPLIT;
constexpr int SENDERS = MEMBERS / SPLIT;  // the blocks whose operand one block multiplies

constexpr int SUM_BLOCKS = BACKWARD ? 1 : GATES, OPERAND_BLOCKS = BACKWARD ? GATES : 1;
using Sums = Blocks<SUM_BLOCKS>;
using Operand = Blocks<OPERAND_BLOCKS>;

// Both axes of a block's part of the matrix run by owning block, then gate, then unit.
constexpr int OWN_SUMS = SUM_BLOCKS * UNITS, BLOCK_SUMS = SPLIT * OWN_SUMS;
constexpr int OWN_WORDS = OPERAND_BLOCKS * UNITS / PER_WORD, BLOCK_WORDS = SENDERS * OWN_WORDS;

// A warp holds M_TILES tiles of 16 sums by CHUNKS chunks. A chunk is two mma deep: 16 bytes for each lane.
constexpr int CHUNK_WORDS = 16;
constexpr int M_TILES = ceil_div(BLOCK_SUMS, 16 * WARPS_M), N_TILES = ROWS / 8;
constexpr int CHUNKS = ceil_div(BLOCK_WORDS, CHUNK_WORDS* WARPS_K), BLOCK_CHUNKS = CHUNKS * WARPS_K;
constexpr bool STREAMED = REGISTER_CHUNKS + SHARED_CHUNKS < CHUNKS;

// The matrix's rows are dealt out so that a lane ends up with SPAN neighbouring sums.
constexpr int SPAN = M_TILES % 2 ? 2 : 4;

// The first of the two sums that a lane gets from one of its warp's tiles.
INLINE int first_sum(int warp_m, int tile, int lane) {
  const int within = tile % (SPAN / 2);
  return (warp_m * M_TILES + tile - within) * 16 + lane / 4 * SPAN + 2 * within;
}

INLINE int tile_count(const Arguments& args) { return ceil_div(args.sequences, ROWS); }

static_assert(UNITS % 8 == 0 && ROWS % 8 == 0 && MEMBERS * UNITS >= HIDDEN && MEMBERS % SPLIT == 0);
static_assert(ROW_LANES * WIDTH >= UNITS && OWNERS <= CELL_TEAM && (!APART || PRODUCTS == 1));
static_assert((WARPS_M - 1) * M_TILES * 16 < BLOCK_SUMS, "nobody would wait for a warp that has no sums");
static_assert(ROUTE == Route::l2 || (!INTERLEAVED && (ROUTE == Route::block ? SENDERS : SPLIT) == 1));
static_assert(!INTERLEAVED || STAGES == 1);
static_assert(!STREAMED || REGISTER_CHUNKS == 0, "the loop over a streamed matrix is not unrolled");
