// A block's part of a recurrent matrix, and its GEMM with an operand on the tensor cores.
#pragma once

#include "float32.cuh"
#include "persistent/schedule.cuh"

using OperandChunk = Words<4>[N_TILES];

// A word of the matrix or of the operand, as the loop multiplies it.
INLINE Word as_loop_factor(Word word) {
  return PRECISION == Precision::float32 ? RaisedSplit::raised(word) : as_factor(word);
}

template <int TILES> INLINE void clear(float (&accumulators)[TILES][N_TILES][4]) {
  EACH(m, TILES)
    EACH(n, N_TILES)
      EACH(i, 4) accumulators[m][n][i] = 0;
}

// (MATRIX_CHUNKS, CHUNK_FRAGMENTS, THREADS) in global memory, from this thread's first.
template <class L> INLINE const Words<4>* fragments_of(const Coords& coords) {
  return coords.args.fragments + L::FIRST_FRAGMENT + coords.thread - L::FIRST_THREAD +
         Index(coords.chain * GROUP_BLOCKS + coords.rank) * LastLayout::END_FRAGMENT;
}

template <class L> class Matrix {
  using Accumulators = typename L::Accumulators;

 public:
  struct Shared {
    Words<4> fragments[at_least(1, L::SHARED_CHUNKS* L::CHUNK_FRAGMENTS* L::THREADS)];
  };

  INLINE Matrix(const Coords& coords, Shared& shared)
      : in_global(fragments_of<L>(coords)), in_shared(shared.fragments + coords.thread - L::FIRST_THREAD) {
    if (!coords.runs_mma || !L::multiplies(coords.thread)) return;
    // Each thread reads back only what it wrote, so no barrier follows.
    for (int i = 0; i < L::SHARED_CHUNKS * L::CHUNK_FRAGMENTS; i++)
      copy_async<16>(in_shared + i * L::THREADS, in_global + (HELD + i) * L::THREADS, true);
    EACH(i, HELD) in_registers[i] = in_global[i * L::THREADS];
    if constexpr (L::SHARED_CHUNKS > 0) end_copies(), wait_for_copies<0>();
    EACH(i, SPLIT_CHUNKS * L::CHUNK_FRAGMENTS) held_split[i] = split<RaisedSplit, true>(in_registers[i]);
  }

  // Starts the accumulators. `read(chunk, operand)` gives the lane's share of x.
  template <class Read> INLINE void multiply_x(Accumulators& accumulators, Read read) const {
    clear(accumulators);
    EACH(chunk, L::X_CHUNKS) {
      OperandChunk operand;
      read(chunk, operand);
      EACH(half, 2)
        EACH(m, L::M_TILES) add_mmas(accumulators[m], accumulators[m], L::CHUNKS + chunk, m, half, operand);
    }
  }

  // Adds to the accumulators. `read(chunk, place, operand)` gives the lane's share of the operand. `place` is
  // chunk % WINDOW.
  template <class Read> INLINE void multiply(Accumulators& accumulators, Read read) const {
    Accumulators second;
    clear(second);
#pragma unroll(L::STREAMED ? 1 : L::CHUNKS)
    for (int first = 0; first < L::CHUNKS; first += L::WINDOW) {
      EACH(place, L::WINDOW) {
        if (first + place >= L::CHUNKS) break;
        OperandChunk operand;
        read(first + place, place, operand);
        EACH(half, 2)
          EACH(m, L::M_TILES)
            add_mmas(TWO_SUMS && half ? second[m] : accumulators[m], second[m], first + place, m, half,
                     operand);
      }
    }
    if constexpr (TWO_SUMS || CORRECTED)
      EACH(m, L::M_TILES)
        EACH(n, N_TILES)
          EACH(i, 4) accumulators[m][n][i] += second[m][n][i];
  }

 private:
  static constexpr int HELD = L::REGISTER_CHUNKS * L::CHUNK_FRAGMENTS;
  static constexpr bool CORRECTED = PRECISION == Precision::float32;
  // With few tiles, one sequence of dependent mma each would leave the tensor cores waiting.
  static constexpr bool TWO_SUMS = !CORRECTED && L::M_TILES * N_TILES < 4;

  INLINE Words<4> fragment(int chunk, int index) const {
    if (!L::STREAMED && chunk < L::REGISTER_CHUNKS) return in_registers[chunk * L::CHUNK_FRAGMENTS + index];
    if (!L::STREAMED || chunk < L::SHARED_CHUNKS)
      return in_shared[((chunk - L::REGISTER_CHUNKS) * L::CHUNK_FRAGMENTS + index) * L::THREADS];
    return in_global[(chunk * L::CHUNK_FRAGMENTS + index) * L::THREADS];
  }

  INLINE Factors<4> split_fragment(int chunk, int index) const {
    if (!L::STREAMED && chunk < SPLIT_CHUNKS) return held_split[chunk * L::CHUNK_FRAGMENTS + index];
    const Words<4> a = fragment(chunk, index);
    return split<RaisedSplit, true, 4>({opaque(a[0]), opaque(a[1]), opaque(a[2]), opaque(a[3])});
  }

  INLINE void add_mmas(float (&accumulators)[N_TILES][4], float (&corrections)[N_TILES][4], int chunk, int m,
                       int half, const OperandChunk& b) const {
    if constexpr (CORRECTED) {
      const auto word = [&](int n, int i) { return b[n][2 * half + i]; };
      mma_float32<RaisedSplit>(accumulators, corrections, split_fragment(chunk, 2 * m + half), word);
    } else {
      const Words<4> a = fragment(chunk, 2 * m + half);
      EACH(n, N_TILES) mma(accumulators[n], a, b[n][2 * half], b[n][2 * half + 1]);
    }
  }

  Factors<4> held_split[at_least(1, SPLIT_CHUNKS* L::CHUNK_FRAGMENTS)];
  Words<4> in_registers[at_least(1, HELD)];
  const Words<4>* const in_global;
  Words<4>* const in_shared;  // (SHARED_CHUNKS, CHUNK_FRAGMENTS, THREADS), from this thread's first
};
