// GEMMs on float32 arrays with wgmma, in true float32 or TF32. It needs sm_90a.
//
// wgmma reads b from shared memory, and a 32-bit type only along k. So producer warps copy both operands,
// and then transpose and split b in place. Two teams take a into registers, and multiply in turn.
#include "gemm/jobs.cuh"
#include "hopper.cuh"

constexpr int TEAM_THREADS = 2 * 128, PRODUCERS = 256, STAGES = 4, AHEAD = 2;
constexpr int LAUNCH_REGISTERS = 128, PRODUCER_REGISTERS = 56, TEAM_REGISTERS = 200;
constexpr int STACK = ROWS / 128;  // a team's MMAs of 64 rows
constexpr int STEPS = DEPTH / 8;   // of an MMA's depth
static_assert(STACK == 1 || !CORRECTED, "the second sums take those registers");

// Its columns are shuffled, so that `fragment` meets no bank conflict.
struct PanelOfA {
  Words<4> pieces[A_ALONG_K ? ROWS : DEPTH][(A_ALONG_K ? DEPTH : ROWS) / 4];

  INLINE Words<4>& at(int row, int column) {
    return pieces[row][column ^ (A_ALONG_K ? row / 2 % 8 : row % 4 * 2)];
  }

  // For the 16 rows from `first` on. Lane 4r + q takes the neighbours 2r and 2r + 1.
  INLINE Words<4> fragment(Word first, int step) {
    const Word lane = Word(thread_index()) % 32, r = lane / 4, q = lane % 4;
    if constexpr (A_ALONG_K)
      return load_matrices<4, false>(&at(first + lane % 8 * 2 + lane / 8 % 2, 2 * step + lane / 16));
    const auto pair = [&](int k) {
      return load<Words<2>>(&at(8 * step + k + q, first / 4 + r / 2)[r % 2 * 2]);
    };
    const Words<2> left = pair(0), right = pair(4);
    return {left[0], left[1], right[0], right[1]};
  }
};

// As wgmma reads it. Its lines are shuffled, so that a lane's sums are runs of four neighbours in c.
struct PanelOfB {
  Words<4> pieces[COLUMNS][DEPTH / 4];

  INLINE Words<4>& at(Word n, Word piece) {
    const Word in_eight = n / 4 % 4 * 2 + n / 16 % 2;
    return pieces[n % 4 * 32 + n / 32 * 8 + in_eight][piece ^ in_eight];
  }

  // Where a piece is copied to. One that is yet to be transposed lies as in global memory.
  INLINE Words<4>& copied(Word row, Word column) {
    return B_ALONG_K ? at(row, column) : pieces[4 * row + column / 8][column % 8];
  }
};

// Of a stage's words. In TF32 there are no corrections.
template <bool OF_A> INLINE Factors<4> factors_of(const Words<4>& w) {
  if constexpr (CORRECTED) return split<PlainSplit, OF_A>(w);
  return {{as_factor(w[0]), as_factor(w[1]), as_factor(w[2]), as_factor(w[3])}};
}

struct Stage {
  PanelOfB b[1 + CORRECTED];  // the high parts, and the corrections
  PanelOfA a;

  // A thread takes the four pieces that it has copied, so no barrier comes before. Four rows of k make a
  // piece in each of four lines.
  INLINE void convert_b(Word thread) {
    constexpr int PIECES = (B_ALONG_K ? DEPTH : COLUMNS) / 4;
    const Word first = thread / PIECES * 4, column = thread % PIECES;
    Words<4> own[4];
    EACH(i, 4) own[i] = b[0].copied(first + i, column);
    if constexpr (!B_ALONG_K) sync_at<1, PRODUCERS>();
    EACH(i, 4) {
      const Factors<4> factors =
          factors_of<false>(B_ALONG_K ? own[i] : Words<4>{own[0][i], own[1][i], own[2][i], own[3][i]});
      const Word n = B_ALONG_K ? first + i : 4 * column + i, piece = B_ALONG_K ? column : first / 4;
      b[0].at(n, piece) = factors.high;
      if constexpr (CORRECTED) b[CORRECTED].at(n, piece) = factors.correction;
    }
  }
};

struct Shared {
  Stage stages[STAGES];
  Mbarrier full[STAGES], empty[STAGES], turns[2];
};
static_assert(sizeof(Shared) + 1024 <= SET_SHARED_BYTES && 4 * PRODUCERS == COLUMNS * DEPTH / 4);

INLINE void produce(const Arguments& args, Shared& shared) {
  const Word thread = thread_index() - TEAM_THREADS;
  Loader loader{args};
  Word loaded = 0;
  const auto load_next = [&] {
    if (loader.has_more()) {
      Stage& stage = shared.stages[loaded % STAGES];
      shared.empty[loaded % STAGES].wait(loaded / STAGES % 2 ^ 1);
      loader.start_copy<false, PRODUCERS>(
          thread, [&](int row, int column) -> auto& { return stage.b[0].copied(row, column); });
      loader.start_copy<true, PRODUCERS>(
          thread, [&](int row, int column) -> auto& { return stage.a.at(row, column); });
      loader.advance(), loaded++;
    }
    end_copies();
  };
#pragma unroll 1
  for (int i = 0; i < AHEAD; i++) load_next();
  for (Word done = 0; done != loaded; done++) {
    wait_for_copies<AHEAD - 1>();
    shared.stages[done % STAGES].convert_b(thread);
    shared.full[done % STAGES].arrive();
    load_next();
  }
}

// A warp of a team. It has 16 rows of each of the team's MMAs.
class Multiplier {
 public:
  using Sums = float[COLUMNS / 8][4];

  INLINE explicit Multiplier(Shared& shared) : shared(shared) {}

  INLINE void add_stage(Sums (&totals)[STACK]) {
    Stage& stage = shared.stages[done % STAGES];
    shared.full[done % STAGES].wait(done / STAGES % 2);
    publish_shared();
    Factors<4> a[STACK][STEPS];
    EACH(m, STACK)
      EACH(step, STEPS) a[m][step].high = stage.a.fragment(first_row + 64 * m, step);
    EACH(m, STACK)
      EACH(step, STEPS) {
        a[m][step] = factors_of<true>(a[m][step].high);
        EACH(i, 4) settle(a[m][step].high[i]);
        EACH(i, 4 * CORRECTED) settle(a[m][step].correction[i]);
      }
    // Tensor cores round their sums towards zero. So in float32 each stage starts afresh, small terms first.
    Sums fresh;
    const Word b = factor_at((const char*)stage.b);
    shared.turns[team].wait(done % 2 ^ !team);
    begin_mmas();
    EACH(step, CORRECTED * STEPS)
      start_wide_mma<false>(fresh, a[0][step].correction, b + sizeof(PanelOfB) / 16 + 2 * step, step);
    EACH(step, STEPS)
      EACH(m, STACK) start_wide_mma<true>(CORRECTED ? fresh : totals[m], a[m][step].high, b + 2 * step, true);
    end_mmas();
    if (thread_index() % 32 == 0) shared.turns[!team].arrive();
    wait_for_mmas<0>();
    shared.empty[done++ % STAGES].arrive();
    EACH(m, STACK)
      EACH(n, COLUMNS / 8)
        EACH(i, 4) {
          settle((CORRECTED ? fresh : totals[m])[n][i]);
          if constexpr (CORRECTED) totals[m][n][i] += fresh[n][i];
        }
  }

  INLINE void store(const Arguments& args, const Job& job, const Sums (&totals)[STACK]) const {
    const Word lane = opaque(thread_index()) % 32;
    EACH(m, STACK)
      EACH(eight, 4)
        EACH(i, 4) {
          Floats values;
          EACH(j, 4) values[j] = totals[m][4 * j + eight][i];
          store_sums(args, job, first_row + 64 * m + lane / 4 * 2 + i / 2,
                     32 * eight + i % 2 * 16 + lane % 4 * 4, values);
        }
  }

 private:
  Shared& shared;
  const int team = warp_index() / 4, first_row = team * 64 * STACK + warp_index() % 4 * 16;
  Word done = 0;  // stages
};

INLINE void consume(const Arguments& args, Shared& shared) {
  Multiplier multiplier(shared);
  for (Word number = block_index(); number < Job::count(args); number += block_count()) {
    Multiplier::Sums totals[STACK] = {};
    for (int left = Job(args, number).stages(); left; left--) multiplier.add_stage(totals);
    multiplier.store(args, Job(args, opaque(number)), totals);  // not kept in registers meanwhile
  }
}

KERNEL(multiply, TEAM_THREADS + PRODUCERS, Arguments) {
  Shared& shared = aligned_shared_memory<Shared>();
  if (thread_index() == 0) {
    EACH(stage, STAGES) shared.full[stage].init(PRODUCERS), shared.empty[stage].init(TEAM_THREADS);
    EACH(team, 2) shared.turns[team].init(4);
  }
  sync_block();
  if (warp_index() >= TEAM_THREADS / 32) {
    trade_registers<LAUNCH_REGISTERS, PRODUCER_REGISTERS>();
    produce(args, shared);
  } else {
    trade_registers<LAUNCH_REGISTERS, TEAM_REGISTERS>();
    consume(args, shared);
  }
}
