// wgmma's operand on its way through L2. The blocks count what they have sent. Once a slice is whole, the
// copy engine pipes it through shared memory, a WINDOW of chunks for each warp at a time.
#pragma once

#include "persistent/operand.cuh"

constexpr int COUNTER_WORDS = 32;  // a line of its own

template <class L> class PipedOperand {
  static constexpr int CHUNK_PITCH = L::WARPS_K * PANEL_WORDS, WINDOW_WORDS = L::WINDOW * CHUNK_PITCH;

 public:
  struct alignas(512) Shared {
    Word words[OPERAND_STAGES][WINDOW_WORDS];
    CopyBarrier full[OPERAND_STAGES];
    Mbarrier empty[OPERAND_STAGES];
  };

  INLINE PipedOperand(const Coords& coords, Shared& shared) : coords(coords), shared(shared) {
    if (coords.runs_mma && coords.thread < OPERAND_STAGES)
      shared.full[coords.thread].init(1), shared.empty[coords.thread].init(MMA_THREADS / 32);
  }

  INLINE void send(int tile, int turn, const Operand& operand) {
    Word* const words = slice(tile, turn, coords.rank / L::SENDERS);
    const int first = coords.rank % L::SENDERS * L::OWN_WORDS;
    if (coords.owner)
      for_pieces<L>(coords, operand, [&](int word, const Piece& piece) {
        store(words + in_operand(coords.tile_sequence, first + word), piece);
      });
    meet_announcer();
    if (is_urgent(turn)) meet_announcer();
  }

  template <class Restart>
  INLINE void multiply(int, int, const GroupMatrix<L>& matrix, typename L::Accumulators& accumulators,
                       Restart) {
    multiply<0>(matrix, accumulators, 0);
  }

  INLINE void tidy_up(int, int) {}
  INLINE void acquire(int) {}
  INLINE void look_ahead(const Iteration&) {}

  // The couriers' part. Each of three warps waits for one thing, so that no wait holds up another.
  INLINE void carry(const Iteration& iteration, int courier) {
    if (courier == 0 && !iteration.last()) announce(iteration.tile, iteration.count);
    if (courier == 1 && !iteration.first()) watch(iteration.tile, iteration.count - 1);
    if (courier == 2 && !iteration.first()) fetch(iteration.tile, iteration.count - 1);
    sync_warp();
  }

 private:
  // The chunks from FIRST on, after the window in stage `before`. The compiler may fail to unroll a loop
  // here, and would then keep the matrix in local memory.
  template <int FIRST>
  INLINE void multiply(const GroupMatrix<L>& matrix, typename L::Accumulators& accumulators, int before) {
    const int own = stage;
    shared.full[own].wait_in_block(parity);
    const Word operand = factor_at((const char*)shared.words) + own * (WINDOW_WORDS / 4);
    matrix.template start<FIRST, at_most(L::WINDOW, L::CHUNKS - FIRST)>(accumulators, operand);
    if constexpr (FIRST > 0) wait_for_mmas<1>(), release(before);
    advance();
    if constexpr (FIRST + L::WINDOW < L::CHUNKS) multiply<FIRST + L::WINDOW>(matrix, accumulators, own);
    else matrix.finish(accumulators), release(own);
  }

  static INLINE void meet_announcer() { sync_at<2, CELL_THREADS + 32>(); }
  static INLINE void meet_watcher() { sync_at<3, 64>(); }

  // The count waits for every store under way. So the tape's wait for the count, unless there are tiles
  // enough to hide it.
  INLINE bool is_urgent(int turn) const { return turn >= third_length; }

  INLINE void announce(int tile, int turn) {
    meet_announcer();
    count_warp(counter(tile, coords.rank / L::SENDERS));
    if (is_urgent(turn)) sync_warp(), meet_announcer();
  }

  INLINE void watch(int tile, int turn) {
    if (coords.lane == 0)
      await_count<true>(counter(tile, coords.rank % L::SPLIT_K), (coords.done + turn + 1) * L::SENDERS);
    sync_warp();
    meet_watcher();
  }

  INLINE void fetch(int tile, int turn) {
    const Word* const words = slice(tile, turn, coords.rank % L::SPLIT_K);
    meet_watcher();
    if (coords.lane) return;
    publish_global();
#pragma unroll 1
    for (int first = 0; first < L::CHUNKS; first += L::WINDOW, advance()) {
      const int bytes = at_most(L::WINDOW, L::CHUNKS - first) * CHUNK_PITCH * sizeof(Word);
      shared.empty[stage].wait(parity ^ 1);
      shared.full[stage].expect(bytes);
      copy_bulk<false>(shared.words[stage], words + first * CHUNK_PITCH, bytes, shared.full[stage], 0);
    }
  }

  // Two slots suffice, as in `MbarrierPair`.
  INLINE Word* slice(int tile, int turn, int part) const {
    const int slot = 2 * coords.tile_number(tile) + (turn & 1);
    return row_of(coords.args.operand_rings, slot * L::SPLIT_K + part, L::SLICE_WORDS);
  }

  INLINE Word* counter(int tile, int part) const {
    return row_of(coords.args.counters, coords.tile_number(tile) * L::SPLIT_K + part, COUNTER_WORDS);
  }

  INLINE void release(int spent) {
    if (coords.lane == 0) shared.empty[spent].arrive();
  }

  INLINE void advance() {
    if (++stage == OPERAND_STAGES) stage = 0, parity ^= 1;
  }

  const Coords& coords;
  Shared& shared;
  const int third_length = shuffle(coords.lane_length, 2);
  int stage = 0, parity = 0;
};
