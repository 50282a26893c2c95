// How the product's sums get from the warps that computed them to the threads that own their units.
#pragma once

#include "matrix.cuh"
#include "roles.cuh"
#include "signals.cuh"

class SumsChannel {
  // Warps that share rows of the matrix meet in the block; blocks that share them meet in the owner's inbox.
  static constexpr bool MEETS_IN_BLOCK = SPLIT == 1 || WARPS_K > 1;
  // The 4 puts the rows that a warp writes at once in different banks.
  static constexpr int PARTIAL_PITCH = WARPS_M * M_TILES * 16 + 4, INBOX_PITCH = OWN_SUMS + 4;

 public:
  struct alignas(16) Shared {
    float partials[MEETS_IN_BLOCK ? WARPS_K * ROWS : 1][PARTIAL_PITCH];
    float inbox[SPLIT > 1 ? 2 * SPLIT * ROWS : 1][INBOX_PITCH];
    Doorbell doorbell;
  };

  INLINE SumsChannel(const Seat& seat, Shared& shared) : seat(seat), shared(shared) {
    if constexpr (SPLIT > 1)
      if (seat.has_cell && seat.thread == 0) shared.doorbell.init();
  }

  INLINE void send(const Accumulators& sums, Roles& roles) {
    sent++;
    EACH(n, N_TILES)
      EACH(odd, 2)
        EACH(span, M_TILES * 2 / SPAN) {
          const int tile = span * SPAN / 2, row = n * 8 + seat.lane % 4 * 2 + odd;
          const int first = first_sum(seat.warp_m, tile, seat.lane);
          Words<SPAN> words;
          EACH(i, SPAN) words[i] = bits_of(sums[tile + i / 2][n][i % 2 * 2 + odd]);
          if constexpr (MEETS_IN_BLOCK) store(&shared.partials[seat.warp_k * ROWS + row][first], words);
          else if (WARPS_M * M_TILES * 16 == BLOCK_SUMS || first < BLOCK_SUMS)
            send_to_owner(row, first, words);
        }
    if constexpr (SPLIT > 1 && MEETS_IN_BLOCK) roles.sync_product(), forward_partials();
    roles.signal_sums();
  }

  INLINE Sums receive(Roles& roles) {
    received++;
    roles.await_sums();
    if constexpr (SPLIT > 1) {
      shared.doorbell.expect(received, SPLIT * ROWS * OWN_SUMS * sizeof(float));
      shared.doorbell.wait(received);
    }
    Sums sums = {};
    if (!seat.owner) return sums;
    EACH(block, SUM_BLOCKS) {
      const int column = block * UNITS + seat.own_unit;
      EACH(source, SPLIT > 1 ? SPLIT : WARPS_K) {
        const Units part = load<Units>(SPLIT > 1 ? inbox(received, source, seat.tile_row) + column
                                                 : shared.partials[source * ROWS + seat.tile_row] + column);
        sums[block] = source ? sums[block] + part : part;
      }
    }
    return sums;
  }

 private:
  INLINE float* inbox(int turn, int source, int row) {
    return shared.inbox[((turn & 1) * SPLIT + source) * ROWS + row];
  }

  template <int N> INLINE void send_to_owner(int row, int sum, const Words<N>& words) {
    store_to_peer(sum / OWN_SUMS, inbox(sent, seat.member % SPLIT, row) + sum % OWN_SUMS,
                  shared.doorbell.of(sent), words);
  }

  INLINE void forward_partials() {
    constexpr int PER_ROW = BLOCK_SUMS / 4;
    EACH(round, ceil_div(ROWS * PER_ROW, THREADS)) {
      const int item = round * THREADS + seat.thread, row = item / PER_ROW, first = item % PER_ROW * 4;
      if (row >= ROWS) break;
      auto sum = load<Vector<float, 4>>(&shared.partials[row][first]);
      EACH(warp, WARPS_K - 1) {
        const auto part = load<Vector<float, 4>>(&shared.partials[(warp + 1) * ROWS + row][first]);
        EACH(i, 4) sum[i] += part[i];
      }
      send_to_owner(row, first, Words<4>{bits_of(sum[0]), bits_of(sum[1]), bits_of(sum[2]), bits_of(sum[3])});
    }
  }

  const Seat& seat;
  Shared& shared;
  int sent = -1, received = -1;
};
