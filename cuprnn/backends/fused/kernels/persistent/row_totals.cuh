// Sums and maxima over all the units of a row. Every owner of the row gets the same bits.
#pragma once

#include "persistent/schedule.cuh"
#include "persistent/signals.cuh"

constexpr int TOTALS_SLOT_WORDS = TILE_SEQUENCES * GROUP_BLOCKS * 4;

class RowTotals {
  static constexpr bool IN_CLUSTER = REDUCTIONS && GROUP_BLOCKS > 1 && ROUTE != Route::l2;
  static_assert(!REDUCTIONS || (32 % ROW_LANES == 0 && OWNERS % 32 == 0),
                "a row's owners are lanes of one warp");

 public:
  struct Shared {
    Words<4> inbox[IN_CLUSTER ? 2 * GROUP_BLOCKS * TILE_SEQUENCES : 1];
    MbarrierPair mbarriers;
  };

  INLINE RowTotals(const Coords& coords, Shared& shared) : coords(coords), shared(shared) {
    if constexpr (IN_CLUSTER)
      if (coords.has_cell && coords.thread == 0) shared.mbarriers.init();
  }

  // Replaces each thread's shares by their totals. Bit i of MAXIMA asks for a maximum, and not a sum.
  template <int MAXIMA, int N> INLINE void reduce(float (&values)[N]) {
    if (CELL_THREADS > OWNERS && coords.thread >= OWNERS) return;
    over_lanes<MAXIMA>(values);
    if constexpr (GROUP_BLOCKS > 1) {
      Words<4> message = {};
      EACH(i, N) message[i] = bits_of(values[i]), values[i] = MAXIMA >> i & 1 ? -op::infinity() : 0;
      const auto add = [&](const Words<4>& part) {
        EACH(i, N) values[i] = combined(MAXIMA >> i & 1, values[i], float_of(part[i]));
      };
      if constexpr (IN_CLUSTER) swap_in_cluster(message, add);
      else swap_through_l2(message, add), over_lanes<MAXIMA>(values);
      turn++;
    }
  }

 private:
  static constexpr int ROUNDS = ceil_div(GROUP_BLOCKS, ROW_LANES);

  static INLINE float combined(bool is_maximum, float a, float b) {
    return is_maximum ? largest(a, b) : a + b;
  }

  template <int MAXIMA, int N> INLINE void over_lanes(float (&values)[N]) {
    UNROLL for (int distance = 1; distance < ROW_LANES; distance *= 2)
      EACH(i, N) values[i] = combined(MAXIMA >> i & 1, values[i], shuffle_xor(values[i], distance));
  }

  template <class Add> INLINE void swap_in_cluster(const Words<4>& message, Add add) {
    Words<4>* const inbox = shared.inbox + (turn & 1) * GROUP_BLOCKS * TILE_SEQUENCES + coords.tile_sequence;
    EACH(round, ROUNDS) {
      const int peer = round * ROW_LANES + coords.row_lane;
      if (peer < GROUP_BLOCKS)
        store_to_peer(peer, inbox + coords.rank * TILE_SEQUENCES, shared.mbarriers.of(turn), message);
    }
    shared.mbarriers.expect(turn, GROUP_BLOCKS * TILE_SEQUENCES * sizeof(message));
    shared.mbarriers.wait(turn);
    EACH(rank, GROUP_BLOCKS) add(inbox[rank * TILE_SEQUENCES]);
  }

  // Each lane adds some of the blocks' messages.
  template <class Add> INLINE void swap_through_l2(const Words<4>& message, Add add) {
    const auto at = [&](int slot, int rank) {
      return coords.args.total_rings + (coords.group_number() * RING_SLOTS + slot) * TOTALS_SLOT_WORDS +
             (coords.tile_sequence * GROUP_BLOCKS + rank) * 4;
    };
    if (coords.row_lane == 0) {
      ring::post(at(ring::slot(turn), coords.rank), message);
      ring::clear<4>(at(ring::spent_slot(turn), coords.rank));
      ring::release(turn);
    }
    constexpr int AT_ONCE = at_most(4, ROUNDS);
    for (int first = coords.row_lane; first < coords.row_lane + GROUP_BLOCKS; first += AT_ONCE * ROW_LANES) {
      Words<4> parts[AT_ONCE] = {};
      for (bool complete = false; any_in_warp(!complete);) {
        EACH(i, AT_ONCE)
          if (first + i * ROW_LANES < GROUP_BLOCKS)
            parts[i] = load_from_l2(at(ring::slot(turn), first + i * ROW_LANES));
        complete = true;
        EACH(i, AT_ONCE) complete &= ring::is_complete(parts[i]);
      }
      EACH(i, AT_ONCE)
        if (first + i * ROW_LANES < GROUP_BLOCKS) add(parts[i]);
    }
    ring::acquire(turn);
  }

  const Coords& coords;
  Shared& shared;
  int turn = 0;
};
