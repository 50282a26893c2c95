// The GRU that resets after the recurrent product. `extra` is the candidate's recurrent share.
struct Cell {
  enum { R, Z, N };

  template <class Context>
  static INLINE State forward(Context&, const Gates& input, const Gates& recurrent, const State& old,
                              Record& record) {
    const Units r = Gate::value(input[R] + recurrent[R]), z = Gate::value(input[Z] + recurrent[Z]);
    const Units n = Act::value(input[N] + r * recurrent[N]);
    record.gates = {r, z, n};
    record.extra = recurrent[N];
    return {(1 - z) * n + z * old.h, 0};
  }

  template <class Context>
  static INLINE State backward(Context&, const Record& record, const State& old, const State& dnew,
                               Gates& dinput, Gates& drecurrent) {
    const Units r = record.gates[R], z = record.gates[Z], n = record.gates[N];
    const Units dn = dnew.h * ((1 - z) * Act::slope(n));
    const Units dz = dnew.h * ((old.h - n) * Gate::slope(z));
    const Units dr = dn * (record.extra * Gate::slope(r));
    dinput = {dr, dz, dn};
    drecurrent = {dr, dz, dn * r};
    return {dnew.h * z, 0};
  }
};
