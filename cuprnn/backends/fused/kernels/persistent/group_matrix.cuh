// A block's part of the recurrent matrix as wgmma's first factor. The operand is the second, in shared
// memory.
#pragma once

#include "hopper.cuh"
#include "persistent/matrix.cuh"

// A factor in shared memory is a row of panels, each with a line for every row. The lines' 16-byte parts
// are swizzled.
template <int LINE_WORDS, int ROWS> INLINE int in_panels(int row, int word) {
  const Word at = (Word(word) / LINE_WORDS * ROWS + row) * LINE_WORDS + Word(word) % LINE_WORDS;
  return at ^ at / 32 % (LINE_WORDS / 4) * 4;
}

// The operand has a panel for each chunk.
constexpr int PANEL_WORDS = TILE_SEQUENCES * CHUNK_WORDS;
INLINE int in_operand(int sequence, int word) {
  return in_panels<CHUNK_WORDS, TILE_SEQUENCES>(sequence, word);
}

template <class L> class GroupMatrix {
  static_assert(L::WARPS_M % 4 == 0 && !L::STREAMED);
  using Accumulators = typename L::Accumulators;
  static constexpr int FRAGMENTS = L::CHUNKS * L::CHUNK_FRAGMENTS, FRAGMENT_WORDS = 4 * L::THREADS;

  // Those in registers are spread evenly. A run of the others would take all of shared memory's time, and
  // hold up every load and store of the cell.
  static constexpr int held_before(int fragment) { return fragment * L::REGISTER_CHUNKS / L::CHUNKS; }
  static constexpr bool is_held(int fragment) { return held_before(fragment + 1) > held_before(fragment); }

 public:
  struct alignas(512) Shared {
    Word words[at_least(1, (FRAGMENTS - held_before(FRAGMENTS)) * FRAGMENT_WORDS)];
  };

  INLINE GroupMatrix(const Coords& coords, Shared& shared) {
    if (!coords.runs_mma) return;
    const Words<4>* const in_global = fragments_of<L>(coords);
    const auto fragment = [&](int number) {
      const int m = number % L::M_TILES, half = number / L::M_TILES % 2;
      return in_global[(number - number % L::CHUNK_FRAGMENTS + 2 * m + half) * L::THREADS];
    };
    const int row = coords.warp * 16 + coords.lane / 4, word = coords.lane % 4;
#pragma unroll 8
    for (int stored = 0; stored < FRAGMENTS - held_before(FRAGMENTS); stored++) {
      const Words<4> words = fragment(stored * L::CHUNKS / at_least(1, L::SHARED_CHUNKS));
      Word* const panel = shared.words + stored * FRAGMENT_WORDS;
      EACH(i, 4) panel[in_panels<8, L::THREADS / 2>(row + i % 2 * 8, word + i / 2 * 4)] = words[i];
    }
    publish_shared();
    EACH(number, FRAGMENTS)
      if (is_held(number)) in_registers[held_before(number)] = fragment(number);
    const int warp = warp_index() - CELL_WARPS;
    in_shared = factor_at((const char*)shared.words) + warp / 4 * (64 * 8 / 4), warp_k = warp / L::WARPS_M;
  }

  // Starts on COUNT of the warp's chunks from FIRST on. In `operand` the WARPS_K warps' chunks take turns.
  template <int FIRST, int COUNT> INLINE void start(Accumulators& accumulators, Word operand) const {
    // The compiler would keep every MMA's two addresses in registers.
    const Word a = opaque(in_shared), b = opaque(operand + (L::WARPS_K > 1) * warp_k * (PANEL_WORDS / 4));
    begin_mmas();
    EACH(step, 2 * COUNT)
      EACH(m, L::M_TILES) {
        const int number = (2 * FIRST + step) * L::M_TILES + m, held = held_before(number);
        const Word own = b + (step / 2 * L::WARPS_K * PANEL_WORDS + step % 2 * 8) / 4;
        if (is_held(number)) start_mma(accumulators[m], in_registers[held], own, FIRST || step);
        else start_mma(accumulators[m], a + (number - held) * (FRAGMENT_WORDS / 4), own, FIRST || step);
      }
    end_mmas();
  }

  INLINE void finish(Accumulators& accumulators) const {
    wait_for_mmas<0>();
    EACH(m, L::M_TILES)
      EACH(n, N_TILES)
        EACH(i, 4) settle(accumulators[m][n][i]);
  }

 private:
  Words<4> in_registers[at_least(1, held_before(FRAGMENTS))];
  Word in_shared, warp_k;
};

template <class L> using MatrixOf = Either<WGMMA, GroupMatrix<L>, Matrix<L>>;
