// Runs one generated nest on a team of threads.
//
// A nest has `width(io)` results for each of its team's rows, and each result combines `depth(io)` values of
// each of its TERMS. LANES threads share a result. A thread works on ROUNDS results and UNROLLED values at once,
// so that their loads overlap; one that has run out repeats the last.
#pragma once

#include "scan/io.cuh"

constexpr int THREADS = SET_THREADS;

// One block, on one row.
struct BlockTeam {
  using Count = Word;
  const At own;

  static INLINE Word threads() { return THREADS; }
  static INLINE Word thread(Word first) { return (thread_index() + THREADS - first % THREADS) % THREADS; }
  static INLINE Word rows(Axis) { return 1; }
  INLINE At at(Axis, Word) const { return own; }
};

// Neighbouring warps lie in different blocks, so that a small nest spreads over the SMs.
INLINE Word thread_in_grid(int block, int blocks, Word first) {
  const Word threads = blocks * THREADS, own = (thread_index() / 32 * blocks + block) * 32 + thread_index() % 32;
  return (own + threads - first % threads) % threads;
}

template <Combine HOW, class Value> INLINE Value neutral() {
  return HOW == Combine::max ? -op::infinity() : HOW == Combine::prod;
}

template <Combine HOW, class Value> INLINE Value combined(Value a, Value b) {
  if constexpr (HOW == Combine::max) return op::maximum(a, b);
  else return HOW == Combine::prod ? a * b : a + b;
}

template <class Count> INLINE Count below(Count end, Count index) { return index < end ? index : end - 1; }

// Each thread's share of ROUNDS results.
template <class Nest, class Team, class Total>
INLINE void combine_terms(const Io& io, const Team& team, const At (&at)[Nest::ROUNDS], const Word (&i)[Nest::ROUNDS],
                          Word lane, Total (&totals)[Nest::ROUNDS][Nest::TERMS]) {
  using Count = Either<Nest::SUMMED == Axis::none, Word, Index>;
  const Word depth = Nest::depth(io);
  Count count = depth;
  if constexpr (Nest::SUMMED != Axis::none) count *= team.summed(Nest::SUMMED, at[0]);
  EACH(round, Nest::ROUNDS) EACH(term, Nest::TERMS) totals[round][term] = neutral<Nest::COMBINE, Total>();
#pragma unroll 1
  for (Count first = 0; first < count; first += Nest::UNROLLED * Nest::LANES) {
    Scalar parts[Nest::ROUNDS][Nest::TERMS];
    EACH(round, Nest::ROUNDS) EACH(n, Nest::UNROLLED) {
      const Count wanted = first + n * Nest::LANES + lane, k = Nest::IS_EVEN ? wanted : below(count, wanted);
      Scalar values[Nest::TERMS];
      if constexpr (Nest::SUMMED == Axis::none) Nest::values(io, at[round], i[round], k, values);
      else Nest::values(io, team.along(Nest::SUMMED, at[0], k / depth), i[0], k % depth, values);
      EACH(term, Nest::TERMS) {
        const Scalar value = k == wanted ? values[term] : neutral<Nest::COMBINE, Scalar>();
        parts[round][term] = n ? combined<Nest::COMBINE>(parts[round][term], value) : value;
      }
    }
    EACH(round, Nest::ROUNDS) EACH(term, Nest::TERMS)
      totals[round][term] = combined<Nest::COMBINE, Total>(totals[round][term], parts[round][term]);
  }
}

// The lanes' totals meet in the first. More than a warp's meet in shared memory, and all the block takes part.
template <class Nest, class Total> INLINE void join_lanes(const Io& io, Word thread, Total (&totals)[Nest::TERMS]) {
  constexpr int IN_WARP = at_most(32, Nest::LANES), WARPS = Nest::LANES / IN_WARP;
  EACH(term, Nest::TERMS) EACH(level, 5)
    if (1 << level < IN_WARP) {
      const Total other = shuffle_xor(totals[term], (Nest::ARE_NEIGHBOURS ? 1 : 32 / IN_WARP) << level);
      totals[term] = combined<Nest::COMBINE>(totals[term], other);
    }
  if constexpr (WARPS > 1) {
    Scalar* const shares = io.chip() + Nest::SHARES + thread / 32 * Nest::TERMS;
    EACH(term, Nest::TERMS)
      if (thread % 32 == 0) shares[term] = totals[term];
    sync_block();
    EACH(term, Nest::TERMS) EACH(warp, WARPS)
      if (warp && thread % Nest::LANES == 0)
        totals[term] = combined<Nest::COMBINE, Total>(totals[term], shares[warp * Nest::TERMS + term]);
  }
}

template <class Nest, class Team> INLINE void run_nest(const Io& io, const Team& team) {
  using Count = typename Team::Count;
  // A column may have millions of rows.
  using Total = Either<Nest::SUMMED == Axis::none, Scalar, double>;
  constexpr int LANES = Nest::LANES, ROUNDS = Nest::ROUNDS, PER_WARP = at_least(1, 32 / LANES);
  const Word width = Nest::width(io), thread = team.thread(Nest::FIRST_THREAD), at_once = team.threads() / LANES;
  const Word lane = Nest::ARE_NEIGHBOURS ? thread % LANES : thread % 32 / PER_WARP;
  const Word in_warp = Nest::ARE_NEIGHBOURS ? thread % 32 / LANES : thread % PER_WARP;
  const Count count = Count(team.rows(Nest::KEPT)) * width, warps_first = thread / at_least(32, LANES) * PER_WARP;
#pragma unroll 1
  for (Count start = 0; start < count; start += ROUNDS * at_once) {
    if (LANES <= 32 && start + warps_first >= count) break;
    const auto item = [&](int round) { return start + warps_first + round * at_once + in_warp; };
    At at[ROUNDS];
    Word i[ROUNDS];
    EACH(round, ROUNDS) {
      const Count own = below(count, item(round)), row = count == width ? 0 : own / width;
      at[round] = team.at(Nest::KEPT, row), i[round] = own - row * width;
    }
    Total totals[ROUNDS][Nest::TERMS];
    if constexpr (Nest::COMBINE == Combine::map) {
      EACH(round, ROUNDS) Nest::values(io, at[round], i[round], 0, totals[round]);
    } else {
      combine_terms<Nest>(io, team, at, i, lane, totals);
      EACH(round, ROUNDS) join_lanes<Nest>(io, thread, totals[round]);
    }
    EACH(round, ROUNDS) {
      Scalar results[Nest::TERMS];
      EACH(term, Nest::TERMS) results[term] = totals[round][term];
      if (lane == 0 && item(round) < count) Nest::put(io, at[round], i[round], results);
    }
  }
}

template <class Team, class... Nests> INLINE void run_all(const Io& io, const Team& team, List<Nests...>) {
  (run_nest<Nests>(io, team), ...);
}

// Lists of nests on one block, with a barrier after each.
template <class... Levels> INLINE void run_levels(const Io& io, const At& at, List<Levels...>) {
  ((run_all(io, BlockTeam{at}, Levels{}), sync_block()), ...);
}
