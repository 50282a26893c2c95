// After a backward time loop with a layer norm: the gradients of Wx and Rh, of their gains and of the biases.
//
// The loop leaves the gradients of the normalised products where the gates were. Nothing here feeds the
// next step, and in the loop it would take more registers than all the rest.
#include "arguments.cuh"

constexpr int THREADS = SET_THREADS, WARPS = THREADS / 32;
constexpr int GATE_PARTS = PITCH / WIDTH;                     // a part is one `Units` of one gate
constexpr int PARTS = ceil_div(GATES * GATE_PARTS, THREADS);  // that a thread takes of each row
constexpr int AT_ONCE = ceil_div(2, PARTS);                   // rows

// More parts than this would not stay in registers, and take long to compile if unrolled.
#define EACH_PART(p) _Pragma("unroll(PARTS <= 4 ? PARTS : 1)") for (int p = 0; p < PARTS; p++)

using Totals = Vector<float, 4>;  // over a row, for Wx and then Rh: of d·gain, and of that times the normal

// A thread's columns. Those beyond the row have no gain, and so add nothing.
struct Part {
  int gate, unit;
  bool exists;
  Units gains[2], dgains[2], dbiases[2];

  INLINE void start(const Arguments& args, int strand, int number) {
    exists = number < GATES * GATE_PARTS;
    gate = exists ? number / GATE_PARTS : 0, unit = number % GATE_PARTS * WIDTH;
    EACH(i, 2) {
      gains[i] = vectors::load(args.weights, args.parameters, strand, gain_number(i), unit,
                               [&](int u) { return exists && unit + u < HIDDEN; });
      dgains[i] = dbiases[i] = 0;
    }
  }

  INLINE int gain_number(int i) const { return vectors::INPUT_GAIN + i * GATES + gate; }
  INLINE int product_at(int i) const { return ((i ? slots::RECURRENT : slots::INPUT) + gate) * PITCH + unit; }
  INLINE int gradient_at(int i) const {
    return (i && gate == SEPARATE_GATE ? slots::EXTRA : slots::ACTIVATED + gate) * PITCH + unit;
  }

  INLINE void store_gradients(float* partials /* (vectors::COUNT, PITCH) */, bool adds) const {
    const auto put = [&](int number, const Units& gradient) {
      float* const target = partials + number * PITCH + unit;
      store(target, adds ? gradient + load<Units>(target) : gradient);
    };
    EACH(i, 2) put(gain_number(i), dgains[i]);
    put(vectors::BIAS + gate, dbiases[0]);
    if (gate == SEPARATE_GATE) put(vectors::SEPARATE_BIAS, dbiases[1]);
  }
};

// A thread's share of one row.
struct RowShare {
  Real* tape;
  Moments moments[2];
  Packed products[PARTS][2], gradients[PARTS][2];

  INLINE void fetch(const Strand& strand, Index row, const Part (&parts)[PARTS]) {
    tape = strand.tape + row * slots::COUNT * PITCH;
    EACH(i, 2) {
      moments[i] = strand.moments[row][i];
      EACH_PART(p) {
        products[p][i] = load<Packed>(tape + parts[p].product_at(i));
        gradients[p][i] =
            i && SEPARATE_GATE < 0 ? gradients[p][0] : load<Packed>(tape + parts[p].gradient_at(i));
      }
    }
  }

  static INLINE void prefetch(const Strand& strand, Index row, const Part (&parts)[PARTS]) {
    const Real* const tape = strand.tape + row * slots::COUNT * PITCH;
    EACH_PART(p) {
      EACH(i, 2) prefetch_to_l2(tape + parts[p].product_at(i));
      EACH(i, 1 + (SEPARATE_GATE >= 0)) prefetch_to_l2(tape + parts[p].gradient_at(i));
    }
  }

  INLINE Totals totals(const Part (&parts)[PARTS]) const {
    Totals found = {};
    EACH_PART(p)
      EACH(i, 2) {
        const Units d = unpack(gradients[p][i]) * parts[p].gains[i];
        found[2 * i] += total(d), found[2 * i + 1] += total(d * normal(p, i));
      }
    EACH(level, 5)
      EACH(k, 4) found[k] += shuffle_xor(found[k], 1 << level);
    return found;
  }

  // Keeps the row packed across the barrier.
  INLINE void forget_unpacked() {
    EACH_PART(p)
      EACH(w, PACKED_WORDS)
        EACH(i, 2) {
          products[p][i][w] = opaque(products[p][i][w]);
          gradients[p][i][w] = i && SEPARATE_GATE < 0 ? gradients[p][0][w] : opaque(gradients[p][i][w]);
        }
  }

  INLINE void finish(Part (&parts)[PARTS], const Totals& totals) {
    forget_unpacked();
    constexpr float SHARE = 1.0f / (GATES * HIDDEN);
    EACH_PART(p)
      EACH(i, 2) {
        const Units d = unpack(gradients[p][i]);
        parts[p].dbiases[i] += d, parts[p].dgains[i] += d * normal(p, i);
        const Units dproduct = moments[i].backward(d * parts[p].gains[i], normal(p, i), totals[2 * i] * SHARE,
                                                   totals[2 * i + 1] * SHARE);
        if (parts[p].exists) store(tape + parts[p].product_at(i), pack(dproduct));
      }
  }

 private:
  INLINE Units normal(int p, int i) const { return moments[i].normalise(unpack(products[p][i])); }
};

CROWDED_KERNEL(norms, THREADS, SET_BLOCKS_PER_PROCESSOR, Arguments) {
  auto& shares = shared_memory<Totals[2][AT_ONCE][WARPS]>();
  const int thread = thread_index(), block = block_index() % int(args.norm_blocks);
  const int strand = block_index() / int(args.norm_blocks) + int(args.first_strand);
  Part parts[PARTS];
  EACH_PART(p) parts[p].start(args, strand, p * THREADS + thread);

  Index begin = 0, end = args.used_rows();
  if constexpr (STACKED) {
    const Index done = args.steps_done(strand), steps = at_most(args.span, args.steps - done);
    begin = (args.reversed ? done : args.steps - done - steps) * args.sequences;
    end = begin + steps * args.sequences;
  }
  const Index stride = args.norm_blocks * AT_ONCE;
  int turn = 0;
  for (Index first = begin + block * AT_ONCE; first < end; first += stride, turn ^= 1) {
    RowShare rows[AT_ONCE];
    EACH(r, AT_ONCE) rows[r].fetch(args.strand[strand], first + r < end ? first + r : first, parts);
    EACH(r, AT_ONCE)
      if (first + stride + r < end) RowShare::prefetch(args.strand[strand], first + stride + r, parts);
    EACH(r, AT_ONCE) {
      const Totals found = rows[r].totals(parts);
      if (thread % 32 == 0) shares[turn][r][thread / 32] = found;
    }
    sync_block();
    EACH(r, AT_ONCE) {
      Totals found = {};
      EACH(warp, WARPS)
        EACH(k, 4) found[k] += shares[turn][r][warp][k];
      if (first + r < end) rows[r].finish(parts, found);
    }
  }
  if (!args.gradients) return;
  float* const partials = args.partials_at(strand, block);
  EACH_PART(p)
    if (parts[p].exists) parts[p].store_gradients(partials, args.steps_done(strand) > 0);
}
