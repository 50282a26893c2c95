// How the GEMM's accumulators get from the warps that computed them to the threads that own their units.
#pragma once

#include "persistent/matrix.cuh"
#include "persistent/roles.cuh"
#include "persistent/signals.cuh"

using Sums = Blocks<BLOCKS>;

class AccumulatorChannel {
  // Warps that share rows of the matrix meet in the block; blocks that share them meet in the owner's inbox.
  static constexpr bool MEETS_IN_BLOCK = SPLIT_K == 1 || WARPS_K > 1;
  // The 4 puts the rows that a warp writes at once in different banks.
  static constexpr int PARTIAL_PITCH = WARPS_M * M_TILES * 16 + 4, INBOX_PITCH = OWN_ACCUMULATORS + 4;

 public:
  struct alignas(16) Shared {
    float partials[MEETS_IN_BLOCK ? WARPS_K * TILE_SEQUENCES : 1][PARTIAL_PITCH];
    float inbox[SPLIT_K > 1 ? 2 * SPLIT_K * TILE_SEQUENCES : 1][INBOX_PITCH];
    MbarrierPair mbarriers;
  };

  INLINE AccumulatorChannel(const Coords& coords, Shared& shared) : coords(coords), shared(shared) {
    if constexpr (SPLIT_K > 1)
      if (coords.has_cell && coords.thread == 0) shared.mbarriers.init();
  }

  INLINE void send(const Accumulators& accumulators, Roles& roles) {
    sent++;
    EACH(n, N_TILES)
      EACH(odd, 2)
        EACH(span, M_TILES * 2 / SPAN) {
          const int tile = span * SPAN / 2, row = n * 8 + coords.lane % 4 * 2 + odd;
          const int first = first_accumulator(coords.warp_m, tile, coords.lane);
          Words<SPAN> words;
          EACH(i, SPAN) words[i] = bits_of(accumulators[tile + i / 2][n][i % 2 * 2 + odd]);
          if constexpr (MEETS_IN_BLOCK)
            store(&shared.partials[coords.warp_k * TILE_SEQUENCES + row][first], words);
          else if (WARPS_M * M_TILES * 16 == BLOCK_ACCUMULATORS || first < BLOCK_ACCUMULATORS)
            send_to_owner(row, first, words);
        }
    if constexpr (SPLIT_K > 1 && MEETS_IN_BLOCK) roles.sync_mma_warps(), forward_partials();
    roles.signal_accumulators();
  }

  INLINE Sums receive(Roles& roles) {
    received++;
    roles.await_accumulators();
    if constexpr (SPLIT_K > 1) {
      shared.mbarriers.expect(received, SPLIT_K * TILE_SEQUENCES * OWN_ACCUMULATORS * sizeof(float));
      shared.mbarriers.wait(received);
    }
    Sums product = {};
    if (!coords.owner) return product;
    EACH(block, BLOCKS) {
      const int column = block * UNITS + coords.own_unit;
      EACH(source, SPLIT_K > 1 ? SPLIT_K : WARPS_K) {
        const Units part = load<Units>(
            SPLIT_K > 1 ? inbox(received, source, coords.tile_sequence) + column
                        : shared.partials[source * TILE_SEQUENCES + coords.tile_sequence] + column);
        product[block] = source ? product[block] + part : part;
      }
    }
    return product;
  }

 private:
  INLINE float* inbox(int turn, int source, int row) {
    return shared.inbox[((turn & 1) * SPLIT_K + source) * TILE_SEQUENCES + row];
  }

  template <int N> INLINE void send_to_owner(int row, int sum, const Words<N>& words) {
    store_to_peer(sum / OWN_ACCUMULATORS, inbox(sent, coords.rank % SPLIT_K, row) + sum % OWN_ACCUMULATORS,
                  shared.mbarriers.of(sent), words);
  }

  INLINE void forward_partials() {
    constexpr int PER_ROW = BLOCK_ACCUMULATORS / 4;
    EACH(round, ceil_div(TILE_SEQUENCES * PER_ROW, MMA_THREADS)) {
      const int item = round * MMA_THREADS + coords.thread, row = item / PER_ROW, first = item % PER_ROW * 4;
      if (row >= TILE_SEQUENCES) break;
      auto sum = load<Vector<float, 4>>(&shared.partials[row][first]);
      EACH(warp, WARPS_K - 1) {
        const auto part = load<Vector<float, 4>>(&shared.partials[(warp + 1) * TILE_SEQUENCES + row][first]);
        EACH(i, 4) sum[i] += part[i];
      }
      send_to_owner(row, first, Words<4>{bits_of(sum[0]), bits_of(sum[1]), bits_of(sum[2]), bits_of(sum[3])});
    }
  }

  const Coords& coords;
  Shared& shared;
  int sent = -1, received = -1;
};
