// Runs one generated nest on a team of threads.
//
// A nest has `width(io)` patches of RESULTS numbers for each of its team's rows, and each combines `depth(io)`
// patches of values. LANES threads share a patch of results. A thread works on ROUNDS of those, and on UNROLLED
// patches of values for each, at once, so that their loads overlap. One that has run out repeats the last.
#pragma once

#include "scan/io.cuh"

constexpr int THREADS = SET_THREADS;

// The threads of one block.
struct BlockTeam {
  using Count = Word;

  static INLINE Word threads() { return THREADS; }
  static INLINE Word thread(Word first) { return (thread_index() + THREADS - first % THREADS) % THREADS; }
};

// Neighbouring warps lie in different blocks, so that a small nest spreads over the SMs.
INLINE Word thread_in_grid(Word block, Word blocks, Word first) {
  const Word threads = blocks * THREADS, thread = thread_index(), start = first % threads;
  const Word own = (thread / 32 * blocks + block) * 32 + thread % 32;
  return own < start ? own + threads - start : own - start;
}

template <class Count> INLINE Count below(Count end, Count index) { return index < end ? index : end - 1; }

// Each thread's share of ROUNDS results.
template <class Nest, class Team, class Total>
INLINE void combine_terms(const Io& io, const Team& team, const At (&at)[Nest::ROUNDS], const Word (&i)[Nest::ROUNDS],
                          Word lane, Total (&totals)[Nest::ROUNDS][Nest::RESULTS]) {
  using Count = Either<Nest::SUMMED != Axis::none && Nest::HAS_DEPTH, Index, Word>;
  const Word depth = Nest::depth(io);
  Count count = depth;
  if constexpr (Nest::SUMMED != Axis::none) count *= team.summed(Nest::SUMMED, at[0]);
  EACH(round, Nest::ROUNDS) EACH(result, Nest::RESULTS) totals[round][result] = neutral<Nest::COMBINE, Total>();
  // A total in double takes many values at a time, since each conversion costs as much as an exponential.
  constexpr int STRIDE = Nest::UNROLLED * Nest::LANES, BATCH = 32 * STRIDE;
#pragma unroll 1
  for (Count start = 0; start < count; start += BATCH) {
    Scalar parts[Nest::ROUNDS][Nest::RESULTS];
    EACH(round, Nest::ROUNDS) EACH(result, Nest::RESULTS) parts[round][result] = neutral<Nest::COMBINE, Scalar>();
#pragma unroll 1
    for (Count first = start; first < count && first < start + BATCH; first += STRIDE)
      EACH(round, Nest::ROUNDS) EACH(n, Nest::UNROLLED) {
        const Count wanted = first + n * Nest::LANES + lane, k = Nest::IS_EVEN ? wanted : below(count, wanted);
        Scalar values[Nest::RESULTS];
        if constexpr (Nest::SUMMED == Axis::none) Nest::values(io, at[round], i[round], k, values);
        else Nest::values(io, team.along(Nest::SUMMED, at[0], k / depth), i[0], k % depth, values);
        EACH(result, Nest::RESULTS) {
          const Scalar value = k == wanted ? values[result] : neutral<Nest::COMBINE, Scalar>();
          parts[round][result] = combined<Nest::COMBINE>(parts[round][result], value);
        }
      }
    EACH(round, Nest::ROUNDS) EACH(result, Nest::RESULTS)
      totals[round][result] = combined<Nest::COMBINE, Total>(totals[round][result], parts[round][result]);
  }
}

// The lanes' totals meet in the first. More than a warp's meet in shared memory, and all the block takes part.
template <class Nest, class Total> INLINE void join_lanes(const Io& io, Word thread, Total (&totals)[Nest::RESULTS]) {
  constexpr int IN_WARP = at_most(32, Nest::LANES), WARPS = Nest::LANES / IN_WARP;
  EACH(result, Nest::RESULTS) EACH(level, 5)
    if (1 << level < IN_WARP) {
      const Total other = shuffle_xor(totals[result], (Nest::ARE_NEIGHBOURS ? 1 : 32 / IN_WARP) << level);
      totals[result] = combined<Nest::COMBINE>(totals[result], other);
    }
  if constexpr (WARPS > 1) {
    Scalar* const shares = io.chip() + Nest::SHARES + thread / 32 * Nest::RESULTS;
    EACH(result, Nest::RESULTS)
      if (thread % 32 == 0) shares[result] = totals[result];
    sync_block();
    EACH(result, Nest::RESULTS) EACH(warp, WARPS)
      if (warp && thread % Nest::LANES == 0)
        totals[result] = combined<Nest::COMBINE, Total>(totals[result], shares[warp * Nest::RESULTS + result]);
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
    Total totals[ROUNDS][Nest::RESULTS];
    if constexpr (Nest::COMBINE == Combine::map) {
      EACH(round, ROUNDS) Nest::values(io, at[round], i[round], 0, totals[round]);
    } else {
      combine_terms<Nest>(io, team, at, i, lane, totals);
      EACH(round, ROUNDS) join_lanes<Nest>(io, thread, totals[round]);
    }
    EACH(round, ROUNDS) {
      Scalar results[Nest::RESULTS];
      EACH(result, Nest::RESULTS) results[result] = totals[round][result];
      if (lane == 0 && item(round) < count) Nest::put(io, at[round], i[round], results);
    }
  }
}

template <class Team, class... Nests> INLINE void run_all(const Io& io, const Team& team, List<Nests...>) {
  (run_nest<Nests>(io, team), ...);
}

// Lists of nests on one block, with a barrier after each.
template <class Team, class... Levels> INLINE void run_levels(const Io& io, const Team& team, List<Levels...>) {
  ((run_all(io, team, Levels{}), sync_block()), ...);
}
