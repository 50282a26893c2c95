// How the operand gets from the threads that own its units to the warps that multiply it.
#pragma once

#include "matrix.cuh"
#include "signals.cuh"

constexpr int PIECE_WORDS = at_most(4, PACKED_WORDS);
using Piece = Words<PIECE_WORDS>;

// Calls `use(word, piece)` for the thread's part of the operand. `word` counts within the block's own.
template <class Use> INLINE void for_pieces(const Seat& seat, const Operand& operand, Use use) {
  EACH(block, OPERAND_BLOCKS) {
    const Packed packed = pack(operand[block]);
    EACH(part, PACKED_WORDS / PIECE_WORDS) {
      Piece piece;
      EACH(w, PIECE_WORDS) piece[w] = as_factor(packed[part * PIECE_WORDS + w]);
      use((block * UNITS + seat.own_unit) / PER_WORD + part * PIECE_WORDS, piece);
    }
  }
}

// Through shared memory: the block's own, or that of every block in the cluster.
class SharedOperand {
  // 16 words past a multiple of 32, so that the two rows that a quarter warp reads use different banks.
  static constexpr int ROW_WORDS = (BLOCK_CHUNKS | 1) * CHUNK_WORDS;

 public:
  struct alignas(16) Shared {
    Word words[2][ROWS][ROW_WORDS];
    Doorbell doorbell;
  };

  INLINE SharedOperand(const Seat& seat, Shared& shared) : seat(seat), shared(shared) {
    for (int i = seat.thread; i < 2 * ROWS * ROW_WORDS; i += THREADS) (&shared.words[0][0][0])[i] = 0;
    if constexpr (ROUTE == Route::cluster) if (seat.thread == 0) shared.doorbell.init();
  }

  INLINE void send(int, int turn, const Operand& operand) {
    Word* const own = shared.words[turn & 1][seat.owner ? seat.tile_row : 0] + seat.member / SPLIT * OWN_WORDS;
    for_pieces(seat, operand, [&](int word, const Piece& piece) {
      if constexpr (ROUTE == Route::cluster) broadcast(own + word, shared.doorbell.of(turn), piece);
      else if (seat.owner) store(own + word, piece);
    });
    if constexpr (ROUTE == Route::cluster) shared.doorbell.expect(turn, ROWS * BLOCK_WORDS * sizeof(Word));
  }

  INLINE void multiply(int, int turn, const Matrix& matrix, Accumulators& sums) {
    const Word* const words =
        shared.words[turn & 1][seat.lane / 4] + seat.warp_k * CHUNKS * CHUNK_WORDS + seat.lane % 4 * 4;
    if constexpr (ROUTE == Route::cluster) shared.doorbell.wait(turn);
    matrix.multiply(sums, [&](int chunk, OperandChunks& operand) {
      EACH(n, N_TILES) operand[0][n] = load<Words<4>>(words + n * 8 * ROW_WORDS + chunk * CHUNK_WORDS);
    });
  }

  INLINE void look_ahead(const Visit&) {}

 private:
  // Neighbouring lanes pool their pieces into 16 bytes, and share out the peers.
  INLINE void broadcast(Word* target, ByteBarrier& barrier, const Piece& piece) {
#if SET_EXPERIMENT & 1
    EACH(i, MEMBERS) if (seat.owner) store_to_peer((seat.member + i + 1) % MEMBERS, target, barrier, piece);
#else
    constexpr int POOL = 4 / PIECE_WORDS;
    const int place = seat.lane % POOL;
    Words<4> pooled;
    EACH(w, 4) pooled[w] = POOL == 1 ? piece[w % PIECE_WORDS] : shuffle(piece[w % PIECE_WORDS], seat.lane - place + w / PIECE_WORDS);
    EACH(round, ceil_div(MEMBERS, POOL)) {
      const int peer = round * POOL + place;
      if (seat.owner && (MEMBERS % POOL == 0 || peer < MEMBERS)) store_to_peer(peer, target - place * PIECE_WORDS, barrier, pooled);
    }
#endif
  }

  const Seat& seat;
  Shared& shared;
};

// A slice is what one block multiplies, as (N_TILES, BLOCK_CHUNKS, 8, CHUNK_WORDS): a warp reads 512 bytes in a row.
constexpr int SLICE_WORDS = ROWS * BLOCK_CHUNKS * CHUNK_WORDS;
constexpr int COPY_WORDS = SPLIT * SLICE_WORDS, SLOT_WORDS = COPIES * COPY_WORDS;

// Through a ring in L2, from which each warp reads straight into its registers.
class RingOperand {
 public:
  struct Shared {};

  INLINE RingOperand(const Seat& seat, Shared&) : seat(seat) {
    EACH(chunk, POLLED_CHUNKS) EACH(n, N_TILES) early[chunk][n] = {ring::EMPTY};
  }

  INLINE void send(int tile, int turn, const Operand& operand) {
    if (!seat.owner) return;
    const auto at = [&](int slot, int copy, int own_word) {
      const int word = seat.member % SENDERS * OWN_WORDS + own_word;
      const int chunk = seat.tile_row / 8 * BLOCK_CHUNKS + word / CHUNK_WORDS;
      const int in_slice = (chunk * 8 + seat.tile_row % 8) * CHUNK_WORDS + word % CHUNK_WORDS;
      return in_slot(tile, slot, seat.member / SENDERS * SLICE_WORDS + in_slice) + copy * COPY_WORDS;
    };
    for_pieces(seat, operand, [&](int word, const Piece& piece) {
      EACH(copy, COPIES) ring::post(at(ring::slot(turn), copy, word), piece);
    });
    for_pieces(seat, operand, [&](int word, const Piece&) {
      EACH(copy, COPIES) ring::clear<PIECE_WORDS>(at(ring::spent_slot(turn), copy, word));
    });
    ring::settle(turn);
  }

  INLINE void multiply(int tile, int turn, const Matrix& matrix, Accumulators& sums) {
    const Word* const words = share_of(tile, turn);
    matrix.multiply(sums, [&](int first, OperandChunks& operand) {
      if (LOOKS_AHEAD && first == 0) EACH(chunk, POLLED_CHUNKS) EACH(n, N_TILES) operand[chunk][n] = early[chunk][n];
      else {
#if SET_EXPERIMENT & 2
        if (first == 0) while (any_in_warp(!ring::is_complete(load_from_l2(words + (seat.member % POLLED_CHUNKS) * 8 * CHUNK_WORDS)))) {}
#endif
        request(words, first, operand);
      }
#if SET_EXPERIMENT & 4
      while (true) {
        bool missing[POLLED_CHUNKS][N_TILES], any = false;
        EACH(chunk, POLLED_CHUNKS) EACH(n, N_TILES) any |= missing[chunk][n] = first + chunk < CHUNKS && !ring::is_complete(operand[chunk][n]);
        if (!any_in_warp(any)) break;
        EACH(chunk, POLLED_CHUNKS) EACH(n, N_TILES) if (missing[chunk][n]) operand[chunk][n] = load_from_l2(words + (n * BLOCK_CHUNKS + first + chunk) * 8 * CHUNK_WORDS);
      }
#else
      while (any_in_warp(!is_complete(first, operand))) request(words, first, operand);
#endif
    });
  }

  // Asks for the next visit's operand now, so that it travels while the cell runs.
  INLINE void look_ahead(const Visit& next) {
    if constexpr (!LOOKS_AHEAD) return;
    if (next.exists()) request(share_of(next.tile, next.count - 1), 0, early);
  }

 private:
  static constexpr bool LOOKS_AHEAD = INTERLEAVED && PRODUCTS == 1 && !STREAMED;

  INLINE Word* in_slot(int tile, int slot, int word) const {
    return row_of(seat.args.operand_rings + word, seat.tile_number(tile) * RING_SLOTS + slot, SLOT_WORDS);
  }

  INLINE const Word* share_of(int tile, int turn) const {
    const int slice = seat.member / SPLIT % COPIES * SPLIT + seat.member % SPLIT;
    return in_slot(tile, ring::slot(turn), slice * SLICE_WORDS + seat.warp_k * CHUNKS * 8 * CHUNK_WORDS + seat.lane * 4);
  }

  static INLINE void request(const Word* words, int first, OperandChunks& operand) {
    EACH(chunk, POLLED_CHUNKS) EACH(n, N_TILES) {
      if (first + chunk < CHUNKS) operand[chunk][n] = load_from_l2(words + (n * BLOCK_CHUNKS + first + chunk) * 8 * CHUNK_WORDS);
    }
  }

  static INLINE bool is_complete(int first, const OperandChunks& operand) {
    bool complete = true;
    EACH(chunk, POLLED_CHUNKS) EACH(n, N_TILES) if (first + chunk < CHUNKS) complete &= ring::is_complete(operand[chunk][n]);
    return complete;
  }

  const Seat& seat;
  OperandChunks early;
};

template <Route route> struct OperandVia { using Channel = SharedOperand; };
template <> struct OperandVia<Route::l2> { using Channel = RingOperand; };
using OperandChannel = OperandVia<ROUTE>::Channel;
