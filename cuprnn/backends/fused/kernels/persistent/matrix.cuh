// A block's part of the recurrent matrix, and its GEMM with an operand on the tensor cores.
#pragma once

#include "float32.cuh"
#include "persistent/schedule.cuh"

constexpr int CHUNK_FRAGMENTS = M_TILES * 2;
using Accumulators = float[M_TILES][N_TILES][4];
using OperandChunk = Words<4>[N_TILES];

INLINE void clear(Accumulators& accumulators) {
  EACH(m, M_TILES)
    EACH(n, N_TILES)
      EACH(i, 4) accumulators[m][n][i] = 0;
}

class Matrix {
 public:
  struct Shared {
    Words<4> fragments[at_least(1, SHARED_CHUNKS * CHUNK_FRAGMENTS * MMA_THREADS)];
  };

  INLINE Matrix(const Coords& coords, Shared& shared)
      : in_global(coords.args.fragments + coords.thread +
                  Index(coords.chain * GROUP_BLOCKS + coords.rank) * MATRIX_CHUNKS * CHUNK_FRAGMENTS *
                      MMA_THREADS),
        in_shared(shared.fragments + coords.thread) {
    if (!coords.runs_mma) return;
    // Each thread reads back only what it wrote, so no barrier follows.
    for (int i = 0; i < SHARED_CHUNKS * CHUNK_FRAGMENTS; i++)
      in_shared[i * MMA_THREADS] = in_global[(HELD + i) * MMA_THREADS];
    EACH(i, HELD) in_registers[i] = in_global[i * MMA_THREADS];
  }

  // Starts the accumulators. `read(chunk, operand)` gives the lane's share of x.
  template <class Read> INLINE void multiply_x(Accumulators& accumulators, Read read) const {
    clear(accumulators);
    EACH(chunk, X_CHUNKS) {
      OperandChunk operand;
      read(chunk, operand);
      EACH(half, 2)
        EACH(m, M_TILES)
          add_mmas(accumulators[m], accumulators[m], fragment(CHUNKS + chunk, 2 * m + half), operand,
                   2 * half);
    }
  }

  // Adds to the accumulators. `read(chunk, place, operand)` gives the lane's share of the operand. `place` is
  // chunk % WINDOW.
  template <class Read> INLINE void multiply(Accumulators& accumulators, Read read) const {
    Accumulators second;
    clear(second);
#pragma unroll(STREAMED ? 1 : CHUNKS)
    for (int first = 0; first < CHUNKS; first += WINDOW) {
      EACH(place, WINDOW) {
        if (first + place >= CHUNKS) break;
        OperandChunk operand;
        read(first + place, place, operand);
        EACH(half, 2)
          EACH(m, M_TILES) {
            const Words<4> a = fragment(first + place, 2 * m + half);
            add_mmas(TWO_SUMS && half ? second[m] : accumulators[m], second[m], a, operand, 2 * half);
          }
      }
    }
    if constexpr (TWO_SUMS || CORRECTED)
      EACH(m, M_TILES)
        EACH(n, N_TILES)
          EACH(i, 4) accumulators[m][n][i] += second[m][n][i];
  }

 private:
  static constexpr int HELD = REGISTER_CHUNKS * CHUNK_FRAGMENTS;
  static constexpr bool CORRECTED = PRECISION == Precision::float32;
  // With few tiles, one sequence of dependent mma each would leave the tensor cores waiting.
  static constexpr bool TWO_SUMS = !CORRECTED && M_TILES * N_TILES < 4;

  INLINE Words<4> fragment(int chunk, int index) const {
    if (!STREAMED && chunk < REGISTER_CHUNKS) return in_registers[chunk * CHUNK_FRAGMENTS + index];
    if (!STREAMED || chunk < SHARED_CHUNKS)
      return in_shared[((chunk - REGISTER_CHUNKS) * CHUNK_FRAGMENTS + index) * MMA_THREADS];
    return in_global[(chunk * CHUNK_FRAGMENTS + index) * MMA_THREADS];
  }

  static INLINE void add_mmas(float (&accumulators)[N_TILES][4], float (&corrections)[N_TILES][4],
                              const Words<4>& a, const Words<4> (&b)[N_TILES], int word) {
    if constexpr (CORRECTED) {
      const Words<4> fresh = {opaque(a[0]), opaque(a[1]), opaque(a[2]), opaque(a[3])};
      mma_float32<false>(accumulators, corrections, fresh, [&](int n, int i) { return b[n][word + i]; });
    } else {
      EACH(n, N_TILES) mma(accumulators[n], a, b[n][word], b[n][word + 1]);
    }
  }

  Words<4> in_registers[at_least(1, HELD)];
  const Words<4>* const in_global;  // (MATRIX_CHUNKS, CHUNK_FRAGMENTS, MMA_THREADS), from this thread's first
  Words<4>* const in_shared;        // (SHARED_CHUNKS, CHUNK_FRAGMENTS, MMA_THREADS), likewise
};
