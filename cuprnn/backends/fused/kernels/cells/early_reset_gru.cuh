// The GRU that resets h before the candidate's product, which is therefore a second one in each step.
// `extra` is that product's operand.
struct Cell {
  enum { R, Z, N };

  template <class Context>
  static INLINE State forward(Context& context, const Gates& input, const Gates& recurrent, const State& old,
                              Record& record) {
    const Units r = Gate::value(input[R] + recurrent[R]), z = Gate::value(input[Z] + recurrent[Z]);
    record.extra = r * context.after_dropout(old.h);
    const Units n = Act::value(input[N] + context.product({record.extra})[N]);
    record.gates = {r, z, n};
    return {(1 - z) * n + z * old.h, 0};
  }

  template <class Context>
  static INLINE State backward(Context& context, const Record& record, const State& old, const State& dnew,
                               Gates& dinput, Gates& drecurrent) {
    const Units r = record.gates[R], z = record.gates[Z], n = record.gates[N];
    const Units dn = dnew.h * ((1 - z) * Act::slope(n));
    const Units dz = dnew.h * ((old.h - n) * Gate::slope(z));
    const Units dreset_h = context.after_dropout(context.product({0, 0, dn})[0]);
    const Units dr = dreset_h * (old.h * Gate::slope(r));
    dinput = {dr, dz, dn};
    drecurrent = {dr, dz, 0};
    return {dnew.h * z + dreset_h * r, 0};
  }
};
