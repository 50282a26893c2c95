// Sums over all the units of a row, for the layer norm. Every owner of the row gets the same bits.
#pragma once

#include "schedule.cuh"
#include "signals.cuh"

constexpr int TOTALS_SLOT_WORDS = ROWS * MEMBERS * 4;

class RowTotals {
  static constexpr bool IN_CLUSTER = LAYER_NORM && MEMBERS > 1 && ROUTE != Route::l2;
  static_assert(!LAYER_NORM || (32 % ROW_LANES == 0 && OWNERS % 32 == 0),
                "a row's owners are lanes of one warp");

 public:
  struct Shared {
    Words<4> inbox[IN_CLUSTER ? 2 * MEMBERS * ROWS : 1];
    Doorbell doorbell;
  };

  INLINE RowTotals(const Seat& seat, Shared& shared) : seat(seat), shared(shared) {
    if constexpr (IN_CLUSTER)
      if (seat.has_cell && seat.thread == 0) shared.doorbell.init();
  }

  // Replaces each thread's shares by their totals.
  template <int N> INLINE void add_up(float (&values)[N]) {
    add_lanes(values);
    if constexpr (MEMBERS > 1) {
      Words<4> message = {};
      EACH(i, N) message[i] = bits_of(values[i]), values[i] = 0;
      const auto add = [&](const Words<4>& part) {
        EACH(i, N) values[i] += float_of(part[i]);
      };
      if constexpr (IN_CLUSTER) swap_in_cluster(message, add);
      else swap_through_l2(message, add), add_lanes(values);
      turn++;
    }
  }

 private:
  static constexpr int ROUNDS = ceil_div(MEMBERS, ROW_LANES);

  template <int N> INLINE void add_lanes(float (&values)[N]) {
    UNROLL for (int distance = 1; distance < ROW_LANES; distance *= 2)
      EACH(i, N) values[i] += shuffle_xor(values[i], distance);
  }

  template <class Add> INLINE void swap_in_cluster(const Words<4>& message, Add add) {
    Words<4>* const inbox = shared.inbox + (turn & 1) * MEMBERS * ROWS + seat.tile_row;
    EACH(round, ROUNDS) {
      const int peer = round * ROW_LANES + seat.row_lane;
      if (peer < MEMBERS) store_to_peer(peer, inbox + seat.member * ROWS, shared.doorbell.of(turn), message);
    }
    shared.doorbell.expect(turn, MEMBERS * ROWS * sizeof(message));
    shared.doorbell.wait(turn);
    EACH(member, MEMBERS) add(inbox[member * ROWS]);
  }

  // Each lane adds some of the members' messages.
  template <class Add> INLINE void swap_through_l2(const Words<4>& message, Add add) {
    const auto at = [&](int slot, int member) {
      return seat.args.total_rings + (seat.group_number() * RING_SLOTS + slot) * TOTALS_SLOT_WORDS +
             (seat.tile_row * MEMBERS + member) * 4;
    };
    if (seat.row_lane == 0) {
      ring::post(at(ring::slot(turn), seat.member), message);
      ring::clear<4>(at(ring::spent_slot(turn), seat.member));
      ring::settle(turn);
    }
    constexpr int AT_ONCE = at_most(4, ROUNDS);
    for (int first = seat.row_lane; first < seat.row_lane + MEMBERS; first += AT_ONCE * ROW_LANES) {
      Words<4> parts[AT_ONCE] = {};
      for (bool complete = false; any_in_warp(!complete);) {
        EACH(i, AT_ONCE)
          if (first + i * ROW_LANES < MEMBERS)
            parts[i] = load_from_l2(at(ring::slot(turn), first + i * ROW_LANES));
        complete = true;
        EACH(i, AT_ONCE) complete &= ring::is_complete(parts[i]);
      }
      EACH(i, AT_ONCE) add(parts[i]);
    }
  }

  const Seat& seat;
  Shared& shared;
  int turn = 0;
};
