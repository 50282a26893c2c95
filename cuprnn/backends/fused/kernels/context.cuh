// What a pass and its cell work with: the recurrent product, the parameter vectors and the layer norm.
#pragma once

#include "inputs.cuh"
#include "noise.cuh"
#include "operand.cuh"
#include "row_totals.cuh"
#include "sums.cuh"

class Context {
 public:
  struct Shared {
    Matrix::Shared matrix;
    Stage stages[STAGES];
    OperandChannel::Shared operand;
    SumsChannel::Shared sums;
    RowTotals::Shared totals;
    Roles::Shared roles;
  };
  static_assert(sizeof(Shared) <= SET_SHARED_BYTES);

  const Seat& seat;
  noise::Hits dropped = {};  // the units of h that recurrent dropout keeps out of the product

  INLINE explicit Context(const Seat& seat, Shared& shared = shared_memory<Shared>())
      : seat(seat),
        roles(seat, shared.roles),
        matrix(seat, shared.matrix),
        operands(seat, shared.operand),
        sums(seat, shared.sums),
        totals(seat, shared.totals) {
    EACH(number, vectors::COUNT) {
      parameters[number] = vectors::load(seat.args.weights, seat.args.parameters, seat.strand, number,
                                         seat.unit, [&](int u) { return seat.is_real(u); });
      gradients[number] = 0;
    }
    roles.sync_peers();
    if (seat.has_cell && INTERLEAVED && seat.thread < CELL_THREADS) roles.signal_go();
    if (seat.multiplies && SPLIT > 1) roles.signal_sums();
  }

  // The product. Warps that run the cell `send` an operand and `receive` the sums that `multiply` makes of
  // it.

  INLINE void move_to(const Visit& visit) {
    tile = visit.tile;
    if constexpr (INTERLEAVED)
      turn = visit.first() ? -1 : BACKWARD ? visit.count * PRODUCTS - 1 : (visit.count - 1) * PRODUCTS;
  }

  INLINE void send(const Operand& operand) {
    operands.send(tile, turn + 1, operand);
    if constexpr (!INTERLEAVED) roles.signal_go();
    operands.tidy_up(tile, turn + 1);
  }

  INLINE void end_turn() { turn++; }

  INLINE void multiply(const Visit& next) {
    constexpr bool OVERLAPS_CELL = APART && INTERLEAVED;
    if constexpr (!OVERLAPS_CELL) roles.await_go();
    Accumulators accumulators;
    operands.multiply(tile, turn, matrix, accumulators);
    operands.look_ahead(next);
    if constexpr (OVERLAPS_CELL) roles.await_go();
    sums.send(accumulators, roles);
  }

  INLINE Sums receive() {
    const Sums received = sums.receive(roles);
    if constexpr (INTERLEAVED) roles.signal_go();
    return received;
  }

  // A further product from inside the cell.
  INLINE Sums product(const Operand& operand) {
    send(operand);
    end_turn();
    multiply({});
    return receive();
  }

  INLINE Units after_dropout(const Units& h) const {
    return RECURRENT_DROPOUT ? h * dropped.choose(0, seat.args.dropout_scale) : h;
  }

  // Parameters.

  INLINE Units vector(int number) const { return number < vectors::COUNT ? parameters[number] : 0; }
  INLINE void add_gradient(int number, const Units& gradient) {
    if (number < vectors::COUNT && !vectors::is_left_to_norms(number)) gradients[number] += gradient;
  }
  INLINE Units clipped(const Units& c) const { return CELL_CLIP ? clip(c, seat.args.cell_clip) : c; }

  INLINE void store_gradients() const {
    if (!seat.has_units || !seat.args.gradients) return;
    float* const target =
        seat.args.partials_at(seat.strand, seat.args.norm_blocks + seat.group * ROWS + seat.tile_row);
    EACH(number, vectors::COUNT) {
      if (vectors::is_left_to_norms(number)) continue;
      float* const own = target + number * PITCH + seat.unit;
      store(own, seat.resumes() ? gradients[number] + load<Units>(own) : gradients[number]);
    }
  }

  // The layer norm.

  // Several norms share one exchange. The values are zero in the padding.
  template <int COUNT, int N> INLINE void moments(const Blocks<N> (&values)[COUNT], Moments (&found)[COUNT]) {
    constexpr float SHARE = 1.0f / (N * HIDDEN);
    float shifts[COUNT] = {}, powers[2 * COUNT] = {};
    if constexpr (!HALF) {
      // E[a²] − E[a]² cancels. That is lost in a half type's rounding; float32 centres first.
      EACH(i, COUNT)
        EACH(block, N) shifts[i] += total(values[i][block]) * SHARE;
      totals.add_up(shifts);
    }
    EACH(i, COUNT)
      EACH(block, N) {
        const Units a = HALF ? values[i][block] : real_part(values[i][block] - shifts[i]);
        powers[2 * i] += total(a), powers[2 * i + 1] += total(a * a);
      }
    totals.add_up(powers);
    EACH(i, COUNT) {
      const float mean = powers[2 * i] * SHARE, variance = powers[2 * i + 1] * SHARE - mean * mean;
      found[i] = {shifts[i] + mean, quick_rsqrt((variance < 0 ? 0 : variance) + seat.args.epsilon)};
    }
  }

  INLINE Moments moments(const Units& a) {
    const Blocks<1> values[] = {{real_part(a)}};
    Moments found[1];
    moments(values, found);
    return found[0];
  }

  // From the gradient of LN(values)·gain to that of `values`. The gains of the blocks follow each other.
  template <int N>
  INLINE Blocks<N> norm_backward(int first_gain, const Moments& moments, const Blocks<N>& values,
                                 Blocks<N> d) {
    constexpr float SHARE = 1.0f / (N * HIDDEN);
    float along[2] = {};
    EACH(block, N) {
      const Units normal = moments.normalise(values[block]);
      add_gradient(first_gain + block, d[block] * normal);
      d[block] *= vector(first_gain + block);
      along[0] += total(d[block]), along[1] += total(d[block] * normal);
    }
    totals.add_up(along);
    EACH(block, N)
      d[block] =
          moments.backward(d[block], moments.normalise(values[block]), along[0] * SHARE, along[1] * SHARE);
    return d;
  }

  INLINE Units norm_backward(int gain, const Moments& of_a, const Units& a, const Units& dnormalised) {
    return norm_backward<1>(gain, of_a, {a}, {dnormalised})[0];
  }

 private:
  INLINE Units real_part(const Units& a) const {
    if constexpr (MEMBERS * ROW_LANES * WIDTH == HIDDEN) return a;
    return for_units([&](int u) { return seat.is_real(u) ? a[u] : 0; });
  }

  Roles roles;
  Matrix matrix;
  OperandChannel operands;
  SumsChannel sums;
  RowTotals totals;
  Units parameters[vectors::COUNT], gradients[vectors::COUNT];
  int tile = 0, turn = -1;  // the last operand that was sent
};
